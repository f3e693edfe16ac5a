//! The refusal of a gRPC call: a 200 with no body, whose headers carry the status.

use super::{MAX_PATIENCE, document};
use crate::nginx::{Filtered, OutOfMemory, Request};
use limit_id_limiter::claim::Wait;
use limit_id_policy::admission::{Reason, Refusal};
use limit_id_policy::claim::Claim;

const GRPC: &[u8] = b"application/grpc";

#[cold]
pub fn answer<'r>(
    request: Request<'r>,
    refusal: &Refusal<'r>,
    claims: &[Claim<'r>],
) -> Result<Filtered<'r>, OutOfMemory> {
    let status: &[u8] = match (refusal.reason, refusal.status) {
        (Reason::Limit(_) | Reason::Rejections(_), _) | (_, 413 | 429) => b"8",
        (_, 403) => b"7",
        (_, 409) => b"10",
        (_, 500) => b"13",
        (_, 503) => b"14",
        _ => b"3",
    };
    let is_web = request
        .content_type()
        .is_some_and(|given| given.starts_with(b"application/grpc-web"));
    request.set_status(200);
    request.set_content_type(if is_web {
        b"application/grpc-web"
    } else {
        GRPC
    });
    request.add_header(b"grpc-status", status)?;
    request.add_header(
        b"grpc-message",
        percent_encoded(request, document::detail(request, refusal, claims)?)?,
    )?;
    match refusal.wait {
        Some(wait @ Wait::Milliseconds(time)) if wait <= MAX_PATIENCE => {
            request.add_header(
                b"grpc-retry-pushback-ms",
                request.pool().number(time.max(1))?,
            )?;
        }
        // Clients read a negative one as "do not retry".
        Some(_) => request.add_header(b"grpc-retry-pushback-ms", b"-1")?,
        None => {}
    }
    Ok(Filtered::HeadersOnly)
}

fn percent_encoded<'r>(request: Request<'r>, text: &[u8]) -> Result<&'r [u8], OutOfMemory> {
    let mut encoded = Vec::with_capacity(text.len());
    for &byte in text {
        match byte {
            b' '..=b'~' if byte != b'%' => encoded.push(byte),
            _ => encoded.extend(format!("%{byte:02X}").bytes()),
        }
    }
    Ok(request.pool().copy(&encoded)?)
}
