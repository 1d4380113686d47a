//! Who may reach the server.

use std::io;
use std::net::{IpAddr, SocketAddr, TcpListener, ToSocketAddrs};

use hyper::StatusCode;
use hyper::header::{AUTHORIZATION, CONTENT_TYPE, HOST, HeaderMap, ORIGIN};
use hyper::http::uri::Authority;
use subtle::ConstantTimeEq;
use tritpack_ternary::{Code, Error, Result};

use crate::failure::{Failure, Outcome};

/// The variable that holds the key. An argument would show in every user's list of processes.
pub const KEY_VARIABLE: &str = "TRITPACK_API_KEY";

/// What a client must show. It has no `Debug`, so that nothing can print a key.
#[derive(Clone)]
pub enum Key {
    /// This secret, as a bearer token.
    Secret(String),
    /// Nothing, so only this machine may be served.
    Missing,
    /// Nothing, and the user means that for any address.
    Waived,
}

/// A socket that is bound, with the rules for its clients.
pub struct Listener {
    pub(crate) socket: TcpListener,
    pub(crate) guard: Guard,
    address: SocketAddr,
}

impl Listener {
    /// Listens at `host` and `port`, if `key` makes that safe. Port 0 is any that is free.
    pub fn bind(host: &str, port: u16, key: Key) -> Result<Self> {
        let unusable = |cause: io::Error| {
            let message = format!("cannot listen on `{host}`, port {port}: {cause}");
            Error::refused(Code::CannotListen, message, "choose another --port or --host")
        };
        let name = host.trim_start_matches('[').trim_end_matches(']');
        let addresses: Vec<SocketAddr> =
            (name, port).to_socket_addrs().map_err(unusable)?.collect();
        let is_loopback = addresses.iter().all(|address| address.ip().to_canonical().is_loopback());
        match &key {
            Key::Missing if !is_loopback => {
                let message = format!("other machines can reach `{host}`, and there is no key");
                let hint = format!("set {KEY_VARIABLE}, or pass --no-key to serve anyone who asks");
                return Err(Error::usage(message, hint));
            }
            Key::Secret(secret) if !secret.bytes().all(|byte| byte.is_ascii_graphic()) => {
                let message = format!("{KEY_VARIABLE} has a character that no header can carry");
                return Err(Error::usage(message, "use ASCII letters, digits and punctuation"));
            }
            _ => {}
        }
        let socket = TcpListener::bind(&addresses[..]).map_err(unusable)?;
        socket.set_nonblocking(true).map_err(unusable)?;
        let address = socket.local_addr().map_err(unusable)?;
        Ok(Self { socket, guard: Guard { key, host: host.to_owned() }, address })
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }
}

/// Judges a request by its headers.
pub(crate) struct Guard {
    key: Key,
    /// The name that the user told the server to listen on.
    host: String,
}

impl Guard {
    /// Refuses what a web page has made a browser send. Loopback is no protection from that.
    pub fn refuse_web_pages(&self, headers: &HeaderMap) -> Outcome<()> {
        let forbidden = |message| Err(Failure::new(StatusCode::FORBIDDEN, "forbidden", message));
        // A browser sets these two itself. The site is `none` for an address that the user typed.
        let is_from_a_site = headers.get("sec-fetch-site").is_some_and(|site| site != "none");
        if is_from_a_site || headers.contains_key(ORIGIN) {
            return forbidden("this server does not answer web pages");
        }
        // A page can point its own name at 127.0.0.1, but the browser then sends that name.
        let host = headers.get(HOST).filter(|_| matches!(self.key, Key::Missing));
        if host.is_some_and(|host| !self.is_own_name(host.as_bytes())) {
            return forbidden(
                "without a key, this server answers only to `localhost` or its address",
            );
        }
        // Old browsers post a form without an origin. Only these two types carry JSON unescaped.
        let kind = headers.get(CONTENT_TYPE).and_then(|kind| kind.to_str().ok());
        let kind = kind.unwrap_or_default().to_ascii_lowercase();
        if kind.starts_with("text/plain") || kind.starts_with("multipart/form-data") {
            let message = "send the body with `Content-Type: application/json`";
            return Err(Failure::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "not_json", message));
        }
        Ok(())
    }

    fn is_own_name(&self, host: &[u8]) -> bool {
        let Ok(authority) = Authority::try_from(host) else { return false };
        let name = authority.host();
        let address = name.trim_start_matches('[').trim_end_matches(']').parse::<IpAddr>();
        address.is_ok()
            || ["localhost", &self.host].iter().any(|own| own.eq_ignore_ascii_case(name))
    }

    /// Refuses a request that lacks the key. The time that this takes tells only the key's length.
    pub fn check_key(&self, headers: &HeaderMap) -> Outcome<()> {
        let Key::Secret(secret) = &self.key else { return Ok(()) };
        let credentials = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok());
        let (scheme, shown) = credentials.and_then(|text| text.split_once(' ')).unwrap_or_default();
        let is_right = bool::from(shown.trim().as_bytes().ct_eq(secret.as_bytes()));
        if is_right && scheme.eq_ignore_ascii_case("bearer") {
            return Ok(());
        }
        let message = "the key is missing or wrong: send it as `Authorization: Bearer KEY`";
        Err(Failure::new(StatusCode::UNAUTHORIZED, "invalid_api_key", message))
    }
}
