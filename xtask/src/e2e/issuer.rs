//! Certificates of the operator's own, and an OpenID Connect issuer that serves over TLS where the operator sits.

use anyhow::Result;
use serde_json::{Value, json};

use super::world::World;
use crate::lab::{OPERATOR, write_file};
use crate::process::{Background, Run, cmd, eventually};

const BASE64_URL: &str = "basenc --base64url --wrap=0 | tr -d =";

fn sh(world: &World, script: &str, input: &str) -> Result<String> {
    cmd!("sh", "-ec", script).current_dir(world.path("")).feed(input.as_bytes())
}

/// Writes `NAME.crt` and `NAME.key` of a CA, which `parent` signs if there is one.
pub fn make_authority(world: &World, name: &str, parent: Option<&str>) -> Result<()> {
    let signer = parent.map(|parent| format!("-CA {parent}.crt -CAkey {parent}.key")).unwrap_or_default();
    let key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes";
    let make =
        format!("openssl req -x509 {key} -keyout {name}.key -out {name}.crt -days 800 -subj /O=Example/CN={name}");
    sh(world, &format!("{make} {signer}"), "").map(drop)
}

pub struct Issuer {
    pub url: String,
    _server: Background,
}

impl Issuer {
    /// Its certificate, which is its own CA, is `issuer.crt` in the scenario's folder.
    pub fn start(world: &World) -> Result<Self> {
        let url = format!("https://{OPERATOR}:8443");
        let make = format!(
            "openssl req -x509 -newkey rsa:2048 -nodes -keyout issuer.key -out issuer.crt -subj /CN=issuer \
               -addext subjectAltName=IP:{OPERATOR}
             openssl rsa -in issuer.key -noout -modulus | cut -d= -f2 | basenc --base16 --decode | {BASE64_URL}"
        );
        let key = json!({"kty": "RSA", "alg": "RS256", "use": "sig", "n": sh(world, &make, "")?, "e": "AQAB"});
        std::fs::create_dir_all(world.path("issuer/.well-known"))?;
        write_file(&world.path("issuer/keys"), json!({"keys": [key]}).to_string())?;
        let discovery = json!({"issuer": url, "jwks_uri": format!("{url}/keys")});
        write_file(&world.path("issuer/.well-known/openid-configuration"), discovery.to_string())?;
        let mut place = world.lab.operator();
        place.current_dir(world.path("issuer"));
        let mut serve = cmd!("openssl", "s_server", "-quiet", "-WWW", "-accept", format!("{OPERATOR}:8443"));
        serve.args(["-cert", "../issuer.crt", "-key", "../issuer.key"]);
        let server = Background::start(place, serve)?;
        eventually("the issuer", 10, || {
            world
                .lab
                .operator()
                .args(["curl", "--silent", "--cacert"])
                .arg(world.path("issuer.crt"))
                .arg(format!("{url}/keys"))
                .run()
        })?;
        Ok(Self { url, _server: server })
    }

    /// A token with these claims, which is good for an hour.
    pub fn token(&self, world: &World, mut claims: Value) -> Result<String> {
        claims["iss"] = json!(self.url);
        claims["exp"] = json!(std::time::UNIX_EPOCH.elapsed()?.as_secs() + 3600);
        let encode = |part: &Value| sh(world, BASE64_URL, &part.to_string());
        let signed = format!("{}.{}", encode(&json!({"alg": "RS256", "typ": "JWT"}))?, encode(&claims)?);
        Ok(format!(
            "{signed}.{}",
            sh(world, &format!("openssl dgst -sha256 -sign issuer.key | {BASE64_URL}"), &signed)?
        ))
    }
}
