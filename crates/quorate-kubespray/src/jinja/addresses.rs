//! The address filters of `ansible.utils`.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use minijinja::value::ValueKind;
use minijinja::{Environment, Error, Value};

use super::filters::invalid;

pub fn add(environment: &mut Environment) {
    for (name, wants_v4) in [("ipaddr", None), ("ipv4", Some(true)), ("ipv6", Some(false))] {
        environment.add_filter(name, move |value: &Value, query: Option<Value>| {
            let query = query.map(|query| query.to_string()).unwrap_or_default();
            let one = |value: &Value| {
                let network = parse(&value.to_string()).ok();
                let network = network.filter(|network| wants_v4.is_none_or(|v4| v4 == network.addr().is_ipv4()));
                network.map_or(Ok(false.into()), |network| answer(value, network, &query))
            };
            if !matches!(value.kind(), ValueKind::Seq | ValueKind::Iterable) {
                return one(value);
            }
            let answers = value.try_iter()?.map(|item| one(&item)).collect::<Result<Vec<_>, _>>()?;
            Ok(answers.into_iter().filter(Value::is_true).collect::<Vec<_>>().into())
        });
    }
    environment.add_filter("nthhost", |network: &str, index: i64| nth(parse(network)?, index).map(|a| a.to_string()));
    environment
        .add_filter("ipmath", |start: &str, by: i64| offset(parse(start)?.addr(), by.into()).map(|a| a.to_string()));
    environment.add_filter("ipsubnet", |network: &str, prefix: u8, index: u32| {
        let network = parse(network)?;
        let outside = || invalid("the network has no such subnet");
        let bits = network.max_prefix_len().checked_sub(prefix).filter(|_| prefix >= network.prefix_len());
        let step =
            bits.and_then(|bits| 2_i128.checked_pow(bits.into())?.checked_mul(index.into())).ok_or_else(outside)?;
        let subnet =
            IpNet::new(offset(network.network(), step)?, prefix).ok().filter(|subnet| network.contains(subnet));
        subnet.map(|subnet| subnet.to_string()).ok_or_else(outside)
    });
    environment
        .add_filter("ipwrap", |text: String| if text.parse::<Ipv6Addr>().is_ok() { format!("[{text}]") } else { text });
}

fn parse(text: &str) -> Result<IpNet, Error> {
    text.parse()
        .or_else(|_| text.parse::<IpAddr>().map(IpNet::from))
        .map_err(|_| invalid("not an address or a network"))
}

fn answer(written: &Value, network: IpNet, query: &str) -> Result<Value, Error> {
    Ok(match query {
        "" => written.clone(),
        "address" => network.addr().to_string().into(),
        "network" => network.network().to_string().into(),
        "netmask" => network.netmask().to_string().into(),
        "prefix" => network.prefix_len().into(),
        "subnet" | "network/prefix" => network.trunc().to_string().into(),
        "net" if network == network.trunc() && network.prefix_len() < network.max_prefix_len() => {
            network.to_string().into()
        }
        "net" => ().into(),
        _ => match (query.parse(), query.parse::<IpNet>()) {
            (Ok(index), _) => format!("{}/{}", nth(network, index)?, network.prefix_len()).into(),
            (_, Ok(outer)) if outer.contains(&network) => written.clone(),
            (_, Ok(_)) => ().into(),
            _ => return Err(invalid("this `ipaddr` query is not supported")),
        },
    })
}

fn nth(network: IpNet, index: i64) -> Result<IpAddr, Error> {
    let (from, by) = if index < 0 { (network.broadcast(), index + 1) } else { (network.network(), index) };
    let address = offset(from, by.into())?;
    if network.contains(&address) { Ok(address) } else { Err(invalid("the network has no such address")) }
}

fn offset(address: IpAddr, by: i128) -> Result<IpAddr, Error> {
    let moved = match address {
        IpAddr::V4(v4) => i32::try_from(by)
            .ok()
            .and_then(|by| v4.to_bits().checked_add_signed(by))
            .map(|bits| Ipv4Addr::from(bits).into()),
        IpAddr::V6(v6) => v6.to_bits().checked_add_signed(by).map(|bits| Ipv6Addr::from(bits).into()),
    };
    moved.ok_or_else(|| invalid("there is no such address"))
}
