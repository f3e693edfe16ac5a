//! Asks the C compiler where fields are, and writes Rust assertions that they are there.
//!
//! The answers are read out of an object file. Nothing is run, so this works when cross-compiling.

use crate::Result;
use crate::layout::Fact;
use std::collections::HashMap;
use std::fmt::Write;
use std::path::Path;

/// The digits of a probe's number pad this to 32 bytes, so the value follows it without a gap.
const MARKER: &str = "limit_id layout probe ";

pub fn assertions(facts: &[Fact], mut compiler: cc::Build, out: &Path) -> Result<String> {
    let mut probes =
        String::from("#include <ngx_config.h>\n#include <ngx_core.h>\n#include <ngx_http.h>\n");
    for (number, fact) in facts.iter().enumerate() {
        let (value, initial) = match fact {
            Fact::Size { of } => (
                "uint64_t value".to_owned(),
                format!("sizeof({})", c_type(of)),
            ),
            Fact::Field { of, name } => {
                let (of, name) = (c_type(of), c_name(name));
                (
                    "uint64_t value[2]".to_owned(),
                    format!("{{offsetof({of}, {name}), sizeof((({of} *) 0)->{name})}}"),
                )
            }
            Fact::BitField { of, name, .. } => (
                format!("{} value", c_type(of)),
                format!("{{.{} = 1}}", c_name(name)),
            ),
        };
        let marker = marker(number);
        writeln!(
            probes,
            "const struct {{ char marker[32]; {value}; }} probe_{number} = {{\"{marker}\", {initial}}};"
        )?;
    }
    std::fs::write(out.join("probes.c"), probes)?;
    let objects = compiler
        .flag("-fno-lto")
        .file(out.join("probes.c"))
        .try_compile_intermediates()?;
    let object = std::fs::read(objects.first().ok_or("the probes gave no object file")?)?;
    let markers = object
        .windows(32)
        .enumerate()
        .filter(|(_, bytes)| bytes.starts_with(MARKER.as_bytes()));
    let starts: HashMap<_, _> = markers.map(|(start, marker)| (marker, start)).collect();

    let mut rust =
        String::from("const fn size_of_field<S, F>(_: fn(&S) -> &F) -> usize { size_of::<F>() }\n");
    for (number, fact) in facts.iter().enumerate() {
        let marker = marker(number);
        let start = *starts
            .get(marker.as_bytes())
            .ok_or("a probe is not in its object file")?;
        let (what, test, answer) =
            compare(fact, &object[start + marker.len()..]).ok_or("a probe is cut short")?;
        let message =
            format!("Rust and nginx disagree about {what}: the C compiler gives {answer}");
        writeln!(rust, "const _: () = assert!({test}, \"{message}\");")?;
    }
    Ok(rust)
}

/// What the fact is about, a Rust expression that holds if it agrees with the probe's `value`, and
/// that value in words.
fn compare(fact: &Fact, value: &[u8]) -> Option<(String, String, String)> {
    let is_big_endian = std::env::var("CARGO_CFG_TARGET_ENDIAN").is_ok_and(|order| order == "big");
    let number = |index: usize| {
        let bytes = *value.get(8 * index..)?.first_chunk()?;
        Some(if is_big_endian {
            u64::from_be_bytes(bytes)
        } else {
            u64::from_le_bytes(bytes)
        })
    };
    Some(match fact {
        Fact::Size { of } => {
            let size = number(0)?;
            (
                of.clone(),
                format!("size_of::<{of}>() == {size}"),
                format!("a size of {size}"),
            )
        }
        Fact::Field { of, name } => {
            let (offset, size) = (number(0)?, number(1)?);
            let test = format!(
                "offset_of!({of}, {name}) == {offset} && size_of_field(|it: &{of}| &it.{name}) == {size}"
            );
            (
                format!("{of}.{name}"),
                test,
                format!("{size} bytes at offset {offset}"),
            )
        }
        Fact::BitField {
            of,
            name,
            unit,
            bit,
        } => {
            let byte = value.iter().position(|&byte| byte != 0)?;
            let place = 8 * byte + value[byte].trailing_zeros() as usize;
            let advice = format!("bit {place}. Reach bit-fields through accessors.c");
            (
                format!("{of}.{name}"),
                format!(
                    "8 * offset_of!({of}, {unit}) == {}",
                    place.wrapping_sub(*bit)
                ),
                advice,
            )
        }
    })
}

fn marker(number: usize) -> String {
    format!("{MARKER}{number:010}")
}

/// nginx ends the tags of its structures in `_s`, and the names of types in `_t`.
fn c_type(name: &str) -> String {
    if name.ends_with("_s") {
        format!("struct {name}")
    } else {
        name.to_owned()
    }
}

/// bindgen adds an underscore to a name that is a keyword in Rust.
fn c_name(name: &str) -> &str {
    name.trim_end_matches('_')
}
