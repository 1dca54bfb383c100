//! An OIDC issuer whose refresh tokens work once, on the API server's address and certificate.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::TcpListener,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicI64, AtomicUsize, Ordering},
    },
    thread,
    time::{SystemTime, UNIX_EPOCH},
};

use anyhow::{Context, Result};
use base64::{
    Engine,
    prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD as BASE64_URL},
};
use nodeport_lab::{CommandExt, Namespace};
use rustls::{
    ServerConfig, ServerConnection, StreamOwned,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use serde_json::{Value, json};

pub const URL: &str = "https://192.0.2.10:8443";
pub const CERTIFICATE: &str = "/run/lab/api.crt";
pub const USER: &str = "alice";
pub const CLIENT: &str = "kubectl";
pub const SECRET: &str = "hush";
const TLS_KEY: &str = "/run/lab/api.key";
const SIGNING_KEY: &str = "/run/lab/issuer.key";

pub struct Issuer {
    host: Namespace,
    /// Of the ID tokens that it gives out from now on, in seconds.
    pub lifetime: AtomicI64,
    refreshes: AtomicUsize,
}

impl Issuer {
    pub fn start(host: &Namespace) -> Result<Arc<Self>> {
        host.run(&format!("openssl genrsa -out {SIGNING_KEY} 2048"))?;
        let file = |path| -> PathBuf { host.sandbox().outside(path) };
        #[expect(
            deprecated,
            reason = "post-quantum key exchange is no use inside the lab"
        )]
        let provider = rustls::crypto::ring::default_provider();
        let tls = ServerConfig::builder_with_provider(Arc::new(provider))
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(
                vec![CertificateDer::from_pem_file(file(CERTIFICATE))?],
                PrivateKeyDer::from_pem_file(file(TLS_KEY))?,
            )?;
        let listener = host.enter(|| Ok(TcpListener::bind(URL.trim_start_matches("https://"))?))?;
        let issuer = Arc::new(Self {
            host: host.clone(),
            lifetime: AtomicI64::new(3600),
            refreshes: AtomicUsize::new(0),
        });
        let (tls, weak) = (Arc::new(tls), Arc::downgrade(&issuer));
        thread::spawn(move || -> Option<()> {
            for client in listener.incoming().flatten() {
                let session = ServerConnection::new(tls.clone()).ok()?;
                // A client that does not trust the certificate hangs up.
                _ = weak.upgrade()?.serve(StreamOwned::new(session, client));
            }
            None
        });
        Ok(issuer)
    }

    pub fn refreshes(&self) -> usize {
        self.refreshes.load(Ordering::SeqCst)
    }

    /// The only one that works now.
    pub fn refresh_token(&self) -> String {
        format!("refresh-{}", self.refreshes())
    }

    pub fn id_token(&self, lifetime: i64) -> Result<String> {
        let expiry = SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs() as i64 + lifetime;
        let claims = json!({"iss": URL, "aud": CLIENT, "sub": USER, "exp": expiry});
        let parts =
            [json!({"alg": "RS256"}), claims].map(|part| BASE64_URL.encode(part.to_string()));
        let signed = parts.join(".");
        let mut openssl = self.host.command("openssl")?;
        openssl.args(["dgst", "-sha256", "-hex", "-sign", SIGNING_KEY]);
        Ok(format!("{signed}.{}", reencode(&openssl.feed(&signed)?)?))
    }

    fn serve(&self, stream: impl Read + Write) -> Result<()> {
        let mut stream = BufReader::new(stream);
        let lines = (&mut stream).lines().map_while(Result::ok);
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let header = |name: &str| {
            let mut fields = head.iter().filter_map(|line| line.split_once(": "));
            fields.find_map(|(key, value)| key.eq_ignore_ascii_case(name).then_some(value))
        };
        let mut form = vec![0; header("content-length").unwrap_or("0").parse()?];
        stream.read_exact(&mut form)?;
        let path = head.first().and_then(|line| line.split(' ').nth(1));
        let (status, reply) = match path.context("no request")? {
            "/.well-known/openid-configuration" => (
                200,
                json!({"issuer": URL, "jwks_uri": format!("{URL}/keys"), "token_endpoint": format!("{URL}/token")}),
            ),
            "/keys" => {
                let modulus = self
                    .host
                    .run(&format!("openssl rsa -in {SIGNING_KEY} -noout -modulus"))?;
                (
                    200,
                    json!({"keys": [{"kty": "RSA", "e": "AQAB", "n": reencode(&modulus)?}]}),
                )
            }
            "/token" => self.grant(header("authorization"), &String::from_utf8(form)?)?,
            _ => (404, json!({})),
        };
        let (reply, stream) = (reply.to_string(), stream.get_mut());
        let head =
            format!("HTTP/1.1 {status} -\r\nConnection: close\r\nContent-Type: application/json");
        write!(
            stream,
            "{head}\r\nContent-Length: {}\r\n\r\n{reply}",
            reply.len()
        )?;
        Ok(stream.flush()?)
    }

    fn grant(&self, authorization: Option<&str>, form: &str) -> Result<(u16, Value)> {
        let has = |name, value: &str| {
            form.split('&')
                .any(|field| field == format!("{name}={value}"))
        };
        let basic = format!(
            "Basic {}",
            BASE64_STANDARD.encode(format!("{CLIENT}:{SECRET}"))
        );
        let is_public = has("client_id", CLIENT) && !form.contains("client_secret");
        if authorization != Some(&basic) && !is_public {
            return Ok((401, json!({"error": "invalid_client"})));
        }
        if !has("grant_type", "refresh_token") || !has("refresh_token", &self.refresh_token()) {
            return Ok((400, json!({"error": "invalid_grant"})));
        }
        self.refreshes.fetch_add(1, Ordering::SeqCst);
        let id_token = self.id_token(self.lifetime.load(Ordering::SeqCst))?;
        Ok((
            200,
            json!({"access_token": "unused", "id_token": id_token, "refresh_token": self.refresh_token()}),
        ))
    }
}

/// From openssl's `NAME=HEX`.
fn reencode(line: &str) -> Result<String> {
    let hex = line.rsplit('=').next().unwrap_or_default().trim();
    let bytes = (0..hex.len())
        .step_by(2)
        .map(|at| u8::from_str_radix(&hex[at..at + 2], 16));
    Ok(BASE64_URL.encode(bytes.collect::<Result<Vec<_>, _>>()?))
}
