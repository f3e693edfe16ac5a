//! Sign-up requests as clients write them, with odd spellings and a few random edits.

use fastrand::Rng;
use limit_id_tests::Request;
use limit_id_tests::body::{FORM, JSON, MULTIPART};

/// Each list is split at `|`. In an address, `V` and `W` stand for two mailboxes.
const ADDRESSES: &str = "V|V|V|V|Sam <V>|\"Doe, Sam\" <V>|V (home)|V, W|V;W|team: V, W;|W <V>|\"W\" <V>|(W) V|<V> <W>|V W";
const ADDRESS_EDITS: &str = "\"|\"|(|)|()|<|>|,|;|:|\\|@|.|+| | |\t|\r|\n|\0|[|]|'|!|-|_|x|%|=|\u{A0}|\u{AD}|\u{200B}|\u{FEFF}|。|＠|é";
const NAMES: &str = "email|email|email|email[]|email[0]|email[address]|[email]|user[email]|[user][email]|user[email][]";
const NAME_EDITS: &str = "[|]|[]|[0]|x|=|]=|.| |\0|\\|\"|%|%5B|%5D|;";
const BODY_EDITS: &str =
    "\"|\\|{|}|[|]|,|:|=|&|;|%|+| |\t|\r|\n|\r\n|\r\n |\0|--|--B0|*|'|\u{FEFF}|%C3|\\u0000";
const JSON_BODIES: &str = r#"{"email":V}|{"email":[V,W]}|{"email":{"address":V}}|{"email":[{"name":"S","address":V}]}|{"user":{"email":V}}|{"email":W,"em\u0061il":V}|{"email":{"name":"team","group":[{"address":V}]}}"#;
const PARAMETERS: &str = "||||||||||||||||; charset=utf-8|; charset=iso-8859-1|; charset=\"utf-16le\"|;charset=utf-7|; boundary=B1";
const PART_HEADERS: &str = "||||||||||||; filename=\"\"|\r\nContent-Type: text/plain; charset=utf-16le|\r\nContent-Type: text/plain; charset=base64|\r\nContent-Disposition: form-data; name=other";

pub fn request(random: &mut Rng, case: u64) -> Request {
    // Mailboxes of its own, so that one case's charge cannot pass for another's.
    let mut serial = 0;
    let mut address = |random: &mut Rng| {
        serial += 1;
        let mailbox = |user| format!("{user}.{serial}n{case}@host{case}.example");
        let text = pick(random, ADDRESSES)
            .replace('V', &mailbox("sam"))
            .replace('W', &mailbox("kim"));
        edited(random, &text, ADDRESS_EDITS, 4)
    };
    let mut fields = |random: &mut Rng| -> Vec<(String, String)> {
        let field = |_| {
            let name = pick(random, NAMES);
            (edited(random, name, NAME_EDITS, 2), address(random))
        };
        [(); 2].map(field).to_vec()
    };

    let query = if random.u8(..8) == 0 {
        url_encoded(&fields(random), random)
    } else {
        String::new()
    };
    let fields = fields(random);
    let (content_type, body) = match random.u8(..3) {
        0 => (FORM, url_encoded(&fields, random)),
        1 => (MULTIPART, multipart(&fields, random)),
        _ => (
            [JSON, JSON, "text/plain", FORM][random.usize(..4)],
            json(&fields, random),
        ),
    };
    let body = if random.bool() {
        body
    } else {
        edited(random, &body, BODY_EDITS, 2)
    };
    let content_type = format!("{content_type}{}", pick(random, PARAMETERS));
    Request::post(&format!("/signup?{query}"), body).header("Content-Type", &content_type)
}

fn pick(random: &mut Rng, list: &'static str) -> &'static str {
    random.choice(list.split('|').collect::<Vec<_>>()).unwrap()
}

/// Half of the time, up to `most` insertions, replacements and deletions, mostly beside
/// punctuation.
fn edited(random: &mut Rng, text: &str, edits: &'static str, most: usize) -> String {
    let mut letters: Vec<char> = text.chars().collect();
    for _ in 0..if random.bool() {
        0
    } else {
        random.usize(1..=most)
    } {
        let is_in_word = |at: usize| {
            at > 0
                && letters
                    .get(at - 1..=at)
                    .is_some_and(|pair| pair.iter().all(|letter| letter.is_alphanumeric()))
        };
        let places: Vec<_> = (0..=letters.len())
            .filter(|&at| !is_in_word(at) || random.u8(..8) == 0)
            .collect();
        let at = random.choice(places).unwrap();
        let end = letters.len().min(at + usize::from(random.u8(..4) == 0));
        let inserted = if end > at && random.bool() {
            ""
        } else {
            pick(random, edits)
        };
        letters.splice(at..end, inserted.chars());
    }
    letters.into_iter().collect()
}

fn url_encoded(fields: &[(String, String)], random: &mut Rng) -> String {
    let mut encode = |text: &str| -> String {
        let encode_byte = |byte: u8| match byte {
            b' ' if random.bool() => "+".into(),
            b'!'..=b'~' if !b"&+#".contains(&byte) && random.u8(..5) > 0 => {
                char::from(byte).to_string()
            }
            _ => format!("%{byte:02X}"),
        };
        text.bytes().map(encode_byte).collect()
    };
    fields
        .iter()
        .map(|(name, value)| format!("{}={}", encode(name), encode(value)))
        .collect::<Vec<_>>()
        .join("&")
}

fn multipart(fields: &[(String, String)], random: &mut Rng) -> String {
    let part = |(name, value): &(String, String)| {
        format!(
            "--B0\r\nContent-Disposition: form-data; name=\"{name}\"{}\r\n\r\n{value}\r\n",
            pick(random, PART_HEADERS)
        )
    };
    fields.iter().map(part).collect::<String>() + "--B0--\r\n"
}

fn json(fields: &[(String, String)], random: &mut Rng) -> String {
    let quoted = |field: usize| serde_json::to_string(&fields[field].1).unwrap();
    pick(random, JSON_BODIES)
        .replace('V', &quoted(0))
        .replace('W', &quoted(1))
}
