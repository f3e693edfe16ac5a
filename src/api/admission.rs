//! Who gets an answer. The API has no login, so by default it serves only this machine's own users.

use crate::nginx::Request;
use crate::nginx::content::Peer;
use std::net::Ipv4Addr;

const FORWARDING_HEADERS: [&[u8]; 6] = [
    b"forwarded",
    b"via",
    b"x-real-ip",
    b"x-client-ip",
    b"true-client-ip",
    b"cf-connecting-ip",
];

/// The error says why not.
pub fn check(request: Request<'_>, is_remote: bool) -> Result<(), String> {
    if is_from_another_site(request) {
        return Err("The API does not answer pages of another origin.".into());
    }
    match why_not_local(request).filter(|_| !is_remote) {
        Some(why) => Err(format!(
            "{why} To allow that, protect the location and add remote=on to \"limit_id_api\"."
        )),
        None => Ok(()),
    }
}

fn why_not_local(request: Request<'_>) -> Option<&'static str> {
    if request
        .headers()
        .any(|(name, _)| is_forwarding(&name.to_ascii_lowercase()))
    {
        return Some("The request has a forwarding header, so it may come from anywhere.");
    }
    match request.peer() {
        Peer::UnixSocket => None,
        Peer::Address(address) if address.is_loopback() => (!is_own_host(request))
            .then_some("The request's Host is not an address, localhost or this server's name."),
        Peer::Address(_) | Peer::Unknown => {
            Some("The request does not come straight from this machine.")
        }
    }
}

fn is_forwarding(name: &[u8]) -> bool {
    name.starts_with(b"x-forwarded") || FORWARDING_HEADERS.contains(&name)
}

/// Any other name could be one that a web page has pointed at loopback.
fn is_own_host(request: Request<'_>) -> bool {
    let host = String::from_utf8_lossy(request.host());
    let is_address = host.starts_with('[') || host.parse::<Ipv4Addr>().is_ok();
    is_address
        || !host.contains('.')
        || host.ends_with(".localhost")
        || request.is_for_named_server()
}

/// Browsers say where a request comes from: with Sec-Fetch-Site on HTTPS and loopback, and
/// otherwise with Origin.
fn is_from_another_site(request: Request<'_>) -> bool {
    let header = |name| request.headers_named(name).next();
    let follows_link =
        header("Sec-Fetch-Mode") == Some(b"navigate") && request.method_name() == b"GET";
    match (header("Sec-Fetch-Site"), header("Origin")) {
        (Some(site), _) => !matches!(site, b"same-origin" | b"none") && !follows_link,
        (None, Some(origin)) => {
            let authority = origin
                .strip_prefix(b"http://")
                .or_else(|| origin.strip_prefix(b"https://"));
            !authority
                .zip(header("Host"))
                .is_some_and(|(authority, host)| authority.eq_ignore_ascii_case(host))
        }
        (None, None) => false,
    }
}
