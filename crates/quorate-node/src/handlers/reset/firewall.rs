//! Removes the rules that the kubelet, kube-proxy and the CNI plugins have left in the kernel.

use anyhow::Result;
use quorate_shared::command::{is_installed, run, run_with_input};

const TABLES: [&str; 2] = ["kube-proxy", "cni_hostport"];
/// Kube-proxy's image may have chosen another backend than the host's default.
const IPTABLES: [&str; 6] =
    ["iptables", "ip6tables", "iptables-nft", "ip6tables-nft", "iptables-legacy", "ip6tables-legacy"];
/// In IPVS mode it holds every Service's address.
const IPVS_INTERFACE: &str = "kube-ipvs0";

/// What cannot be listed, for want of the program or of support in the kernel, is taken to hold no rules.
pub async fn remove() -> Result<()> {
    let tables = run("nft", &["list", "tables"]).await.unwrap_or_default();
    for table in tables.lines().filter(|line| line.split(' ').nth(2).is_some_and(|name| TABLES.contains(&name))) {
        run_with_input("nft", &["-f", "-"], &format!("delete {table}\n")).await?;
    }
    for program in IPTABLES.into_iter().filter(|program| is_installed(program)) {
        let script = removal_script(&run(&format!("{program}-save"), &[]).await.unwrap_or_default());
        if !script.is_empty() {
            run_with_input(&format!("{program}-restore"), &["--noflush", "--wait"], &script).await?;
        }
    }
    delete_interface(IPVS_INTERFACE).await
}

pub async fn delete_interface(name: &str) -> Result<()> {
    if nix::net::if_::if_nametoindex(name).is_ok() {
        run("ip", &["link", "delete", name]).await?;
    }
    Ok(())
}

/// From `iptables-save`'s output, input for `iptables-restore --noflush` that leaves every other rule untouched.
fn removal_script(saved: &str) -> String {
    let is_theirs = |chain: &str| chain.starts_with("KUBE-") || chain.starts_with("CNI-");
    let mut script = String::new();
    for table in saved.split("\nCOMMIT") {
        let name = table.lines().find(|line| line.starts_with('*'));
        let chains = table.lines().filter_map(|line| line.strip_prefix(':')?.split(' ').next());
        let chains: Vec<&str> = chains.filter(|chain| is_theirs(chain)).collect();
        let (Some(name), false) = (name, chains.is_empty()) else { continue };
        let is_jump = |rule: &&str| {
            let words: Vec<&str> = rule.split(' ').collect();
            matches!(words[..], [from, .., "-j" | "-g", to] if !is_theirs(from) && is_theirs(to))
        };
        let jumps = table.lines().filter_map(|line| line.strip_prefix("-A ")).filter(is_jump);
        script += &format!("{name}\n");
        // Declaring a chain empties it.
        script.extend(chains.iter().map(|chain| format!(":{chain} - [0:0]\n")));
        script.extend(jumps.map(|rule| format!("-D {rule}\n")));
        script.extend(chains.iter().map(|chain| format!("-X {chain}\n")));
        script += "COMMIT\n";
    }
    script
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_kubernetes_chains_and_the_jumps_to_them_go() {
        let saved = "# Generated\n*raw\n:OUTPUT ACCEPT [0:0]\nCOMMIT\n*nat\n:OUTPUT ACCEPT [0:0]\n:DOCKER - [0:0]\n\
                     :KUBE-SERVICES - [0:0]\n:KUBE-SVC-A - [0:0]\n-A OUTPUT -j DOCKER\n\
                     -A OUTPUT -m comment --comment \"service portals\" -j KUBE-SERVICES\n\
                     -A OUTPUT -m comment --comment \"not -j KUBE-SERVICES\" -j ACCEPT\n-A KUBE-SERVICES -j KUBE-SVC-A\nCOMMIT\n";
        let wanted = "*nat\n:KUBE-SERVICES - [0:0]\n:KUBE-SVC-A - [0:0]\n\
                      -D OUTPUT -m comment --comment \"service portals\" -j KUBE-SERVICES\n\
                      -X KUBE-SERVICES\n-X KUBE-SVC-A\nCOMMIT\n";
        assert_eq!(removal_script(saved), wanted);
    }
}
