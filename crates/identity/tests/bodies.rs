//! Which values a body yields, and which bodies are refused.

use limit_id_identity::body::{Fields, Unreadable};
use limit_id_identity::spelling::Spelling;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const JSON: &str = "application/json";
const FORM: &str = "application/x-www-form-urlencoded";
const MULTIPART: &str = "multipart/form-data; boundary=B0";

/// A source that starts with `/` is a pointer, and any other a form field.
fn read(
    sources: &[&str],
    content_type: &str,
    body: impl AsRef<[u8]>,
) -> Result<Vec<String>, Unreadable> {
    let mut fields = Fields::default();
    for source in sources {
        if source.starts_with('/') {
            fields.add_json(source).unwrap()
        } else {
            fields.add_form(source)
        }
    }
    limit_id_identity::body::check_headers(
        [(&b"Content-Type"[..], content_type.as_bytes())].into_iter(),
    )?;
    let mut values = Vec::new();
    fields.read(Some(content_type.as_bytes()), body.as_ref(), &mut |value| {
        values.push(String::from_utf8_lossy(value).into_owned());
        Ok(())
    })?;
    values.dedup();
    Ok(values)
}

fn email(content_type: &str, body: impl AsRef<[u8]>) -> Result<Vec<String>, Unreadable> {
    read(&["/email", "email"], content_type, body)
}

#[track_caller]
fn assert_yields(content_type: &str, cases: &[(&str, &[&str])]) {
    for (body, values) in cases {
        assert_eq!(email(content_type, body).expect(body), *values, "{body:?}");
        let long = body.to_string() + &" ".repeat(20_000);
        assert!(
            content_type != JSON || email(JSON, long).expect(body) == *values,
            "{body:?}"
        );
    }
}

fn part(headers: &str, value: &str) -> String {
    format!("--B0\r\n{headers}\r\n\r\n{value}\r\n")
}

fn named(parameters: &str, value: &str) -> String {
    part(
        &format!("Content-Disposition: form-data; {parameters}"),
        value,
    )
}

fn closed(parts: impl AsRef<str>) -> String {
    format!("{}--B0--\r\n", parts.as_ref())
}

#[test]
fn json_yields_every_member_that_a_parser_might_take() {
    assert_yields(
        JSON,
        &[
            ("\u{FEFF} {\r\n\t\"email\" : \" a \"\r\n}\r\n", &["a"]),
            (
                r#"{"email":"a","email":"b","EMAIL":"c","\u0065mail":"\u0064"}"#,
                &["a", "b", "c", "d"],
            ),
            (
                r#"{"email":["a",["b"],{"address":"c"},null,""]}"#,
                &["a", "b", "c"],
            ),
            (
                r#"[{"email":"a"},1,-1,1.5,"x",true,null,[{"email":"b"}]]"#,
                &["a", "b"],
            ),
            (r#"{"email":["\"a\\", ":"]}"#, &["\"a\\", ":"]),
            (
                r#"{"email":12345678901234567890123}"#,
                &["12345678901234567890123"],
            ),
            (r#"{"email":1.50e3}"#, &["1.50e3", "1500"]),
            (r#"{"emails":"a","user":{"email":"b"},"big":1e999}"#, &[]),
            (
                r#"[1e999,"\ud800",[[],{}],{"\ud800":[1],"x":"["},[{"email":"a"}]]"#,
                &["a"],
            ),
            ("null", &[]),
            (" \r\n", &[]),
        ],
    );
}

#[test]
fn a_number_may_have_any_length_and_half_a_surrogate_pair_is_refused_only_in_the_field() {
    let long = "7".repeat(5000);
    let body = format!(r#"{{"x":{long},"y":"\udc00","email":[{long},"a"]}}"#);
    assert_eq!(email(JSON, body).unwrap(), [&long, "a"]);
    assert_eq!(
        email(JSON, r#"{"email":"\udc00"}"#),
        Err(Unreadable::NotUtf8)
    );
}

#[test]
fn a_pointer_follows_names_indexes_and_escapes() {
    let body = r#"{"to":[{"a/b":"x"},{"a/b":"y"}],"uſer":{"~K":"z"}}"#;
    assert_eq!(read(&["/to/a~1b"], JSON, body).unwrap(), ["x", "y"]);
    assert_eq!(
        read(&["/to/1/a~1b", "/user/~0k"], JSON, body).unwrap(),
        ["y", "z"]
    );
    let body = r#"{"И\u041cя":"a","им":"x","ς한\/\ud83d\ude00":"b","Σ\ud55c/😀":"c","\ud83d":"x"}"#;
    // The names of a long text are read in another way.
    for body in [body.to_owned(), " ".repeat(20_000) + body] {
        assert_eq!(
            read(&["/имя", "/σ한~1😀"], JSON, body).unwrap(),
            ["a", "b", "c"]
        );
    }
    for pointer in ["", "/", "email", "/a~", "/a~2"] {
        assert!(Fields::default().add_json(pointer).is_err(), "{pointer}");
    }
}

#[test]
fn malformed_json_is_refused_whatever_its_label() {
    for body in [
        r#"{"email":"a"}x"#,
        r#"{"email":"a",}"#,
        "{'email':'a'}",
        r#"[NaN,{"email":"a"}]"#,
        "{",
    ] {
        for content_type in [JSON, FORM, "text/plain", ""] {
            assert!(
                matches!(
                    email(content_type, body),
                    Err(Unreadable::MalformedJson { line: 1, .. })
                ),
                "{body}"
            );
        }
    }
}

#[test]
fn json_may_nest_128_deep_and_brackets_in_strings_do_not_count() {
    let nested =
        |depth: usize, inside: &str| format!("{}{inside}{}", "[".repeat(depth), "]".repeat(depth));
    assert_eq!(
        email(JSON, nested(127, r#"{"email":"[[\"[["}"#)).unwrap(),
        ["[[\"[["]
    );
    assert_eq!(email(JSON, nested(128, "{}")), Err(Unreadable::TooDeep));
    assert_eq!(
        email(JSON, format!(r#"{{"skipped":{}}}"#, nested(128, ""))),
        Err(Unreadable::TooDeep)
    );
}

#[test]
fn a_form_yields_every_pair_that_a_framework_might_take() {
    assert_yields(
        FORM,
        &[
            ("\u{FEFF}email=a%40x+y\r\n", &["a@x y"]),
            (
                "email=a&EMAIL=b&%65mail=c&email[]=d&email%5B7%5D=e",
                &["a", "b", "c", "d", "e"],
            ),
            ("[email]=a&+email=b&email%00x=c", &["a", "b", "c"]),
            ("x=1;email=a", &["a"]),
            ("[email]x=y]=a", &["y]=a", "a"]),
            ("email=%41%", &["A%", "%41%"]),
            ("emails=a&x=email&email&email=", &[]),
        ],
    );
}

#[test]
fn under_a_legacy_charset_only_ascii_values_are_read() {
    let latin_1 = format!("{FORM}; charset=ISO-8859-1");
    assert_eq!(email(&latin_1, "name=%E9&email=a").unwrap(), ["a"]);
    // In Latin-1 the last byte of this one character is a space.
    assert_eq!(
        email(&latin_1, "email=%EF%BC%A0a"),
        Err(Unreadable::Charset)
    );
    let headers = "Content-Disposition: form-data; name=email\r\nContent-Type: text/plain; charset=windows-1252";
    assert_eq!(
        email(MULTIPART, closed(part(headers, "＠a"))),
        Err(Unreadable::Charset)
    );
}

#[test]
fn a_nested_form_name_matches_as_php_and_express_read_it() {
    assert_eq!(
        read(&["e_mail"], FORM, "e.mail=a&e+mail=b&e[mail=c").unwrap(),
        ["a", "b", "c"]
    );
    let body = "user[email]=a&[user][email]=b&user[email][]=c&[user]x%00[email]=d&user[name]=x&user[emails]=x\
                &[user]x=[email]=e&user[name]x=[email]=x";
    assert_eq!(
        read(&["user[email]"], FORM, body).unwrap(),
        ["a", "b", "c", "d", "e"]
    );
}

#[test]
fn json_labelled_as_a_form_is_read_both_ways_even_without_a_form_source() {
    let body = r#"{"user":{"email":"a"},"x":"&user[email]=b&"}"#;
    assert_eq!(read(&["/user/email"], FORM, body).unwrap(), ["a", "b"]);
    assert_eq!(read(&["/user/email"], JSON, body).unwrap(), ["a"]);
}

#[test]
fn multipart_yields_every_part_of_that_name() {
    let names = [
        r#"name="email""#,
        "NAME=Email",
        "name='email[]'",
        r#"name="e\mail""#,
        r#"filename="f"; name = "%65mail""#,
    ];
    for parameters in names {
        let body = closed(named(r#"name="file"; filename="email""#, "x") + &named(parameters, "a"));
        assert_eq!(
            email(MULTIPART, format!("A preamble.\r\n{body}")).expect(parameters),
            ["a"],
            "{parameters}"
        );
    }
}

#[test]
fn multipart_as_clients_write_it_is_read() {
    let boundaries = [
        ("----WebKitFormBoundary7MA4", ""),
        ("alamofire.boundary.9f", ""),
        ("----=_Part_0_1.2", "\""),
    ];
    for (boundary, quote) in boundaries {
        let headers = "Content-Type: text/plain; charset=UTF-8\r\nContent-Transfer-Encoding: 8bit\r\n\
                       Content-Disposition: form-data; name=email";
        let file = named(
            "name=file; filename=\"my name=é.txt\"; filename*=utf-8''my%20name.txt",
            "x",
        );
        let body = closed(part(headers, "a") + &file).replace("B0", boundary);
        let content_type =
            format!("multipart/form-data; boundary={quote}{boundary}{quote}; charset=utf-8");
        assert_eq!(email(&content_type, body).expect(boundary), ["a"]);
    }
}

#[test]
fn multipart_that_parsers_would_split_differently_is_refused() {
    let (decoy, victim) = (named("name=x", "x"), named("name=email", "a"));
    let bodies = [
        victim.clone(),
        closed(&victim).replace("\r\n", "\n"),
        closed(named("name=x", &format!("x\n{victim}"))),
        closed(&decoy) + &closed(&victim),
        closed(&decoy) + &victim["--B0\r\n".len()..],
        victim["--B0\r\n".len()..].to_owned() + &closed(&decoy),
        closed(named(
            "name=email\r\nContent-Disposition: form-data; name=x",
            "a",
        )),
        closed(named("name*=utf-8''%65mail", "a")),
        closed(named("name=x; name*0=em; name*1=ail", "a")),
        closed(named("filename=email", "a")),
        closed(named(
            "name=email\r\nContent-Transfer-Encoding: base64",
            "YQ==",
        )),
        closed(decoy.repeat(1001)),
    ];
    for body in bodies {
        assert!(
            matches!(
                email(MULTIPART, &body),
                Err(Unreadable::MalformedMultipart(_))
            ),
            "{body:?}"
        );
    }
    for parameters in [
        "",
        "; boundary=B0; boundary=B1",
        "; xboundary=B1; boundary=B0",
        "; boundary=B0; boundary*=utf-8''B1",
    ] {
        let outcome = email(&format!("multipart/form-data{parameters}"), closed(&decoy));
        assert!(
            matches!(outcome, Err(Unreadable::MalformedMultipart(_))),
            "{parameters}"
        );
    }
}

#[test]
fn text_that_is_not_utf_8_is_refused() {
    for bytes_of in [u16::to_le_bytes, u16::to_be_bytes] {
        for text in ["{\"email\":\"a\"}", "\u{FEFF}{\"email\":\"a\"}"] {
            assert_eq!(
                email(
                    FORM,
                    text.encode_utf16().flat_map(bytes_of).collect::<Vec<_>>()
                ),
                Err(Unreadable::NotUtf8)
            );
        }
    }
    assert_eq!(
        email(JSON, b"{\"email\":\"\xE9\"}"),
        Err(Unreadable::NotUtf8)
    );
    for parameters in [
        "charset=utf-7",
        "charset=utf-8; CHARSET = \"utf-16\"",
        "charset*=''ibm037",
    ] {
        assert_eq!(
            email(&format!("{JSON}; {parameters}"), "{}"),
            Err(Unreadable::Charset)
        );
    }
    let field = named(
        "name=email\r\nContent-Type: text/plain; charset=utf-16le",
        "a\0",
    );
    assert_eq!(email(MULTIPART, closed(field)), Err(Unreadable::Charset));
}

#[test]
fn a_key_reads_at_most_16_kib_of_values() {
    let repeated = |count| format!("email={}&", "a".repeat(1024)).repeat(count);
    assert!(email(FORM, repeated(16)).is_ok());
    assert_eq!(email(FORM, repeated(17)), Err(Unreadable::ValuesTooLong));
}

fn scraps() -> impl Strategy<Value = String> {
    let scraps = "{|}|[|]|\"|\\|:|,|email|\"email\":|=|&|;|%|%5D|\0|é|İ|@|(|)|<|>|+|.|1e5| |\r\n|--B0|--|name=|xn--";
    prop::collection::vec(
        prop::sample::select(scraps.split('|').collect::<Vec<_>>()),
        0..24,
    )
    .prop_map(|all| all.concat())
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000, rng_seed: RngSeed::Fixed(3), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn no_text_panics_a_reader(text in scraps()) {
        let _ = (email(FORM, &text), email(JSON, "[".repeat(129) + &text), email(JSON, format!("[{}{text}", "[],".repeat(129))));
        let _ = (email(MULTIPART, closed(named(&text, &text))), email(&format!("{MULTIPART}{text}"), "x"));
        for spelling in [Spelling::Email, Spelling::Phone, Spelling::Lower] {
            let outcome = spelling.each(text.as_bytes(), &mut |_| Ok(()));
            prop_assert!(matches!(outcome, Ok(()) | Err(Unreadable::AmbiguousAddress)));
        }
    }

    #[test]
    fn a_string_comes_back_as_it_was_encoded(value in scraps(), other in scraps()) {
        let value = format!("<{value}>");
        let body = serde_json::json!({ "a": other, "email": [{ other.clone(): value }], "z": [other] });
        prop_assert_eq!(email(JSON, body.to_string()), Ok(vec![value]));
    }
}

const PIECES: &str = r#"{ } [ ] , : " "a" "email": {"a": "seven.." "a_longer_text" \ \" \n \u00e9 "e\ud800": \u12 \x é # ! 0 7 - + . e E 1.5 true fals null"#;

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 20_000, rng_seed: RngSeed::Fixed(3), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn json_is_refused_exactly_when_serde_json_refuses_it(place in 0..4usize, picks in prop::collection::vec(0..99usize, 0..6)) {
        let pieces: Vec<_> = PIECES.split(' ').chain([" ", "\n", "\t", "\x0c", "\x1f", "\x7f"]).collect();
        let text: String = picks.iter().map(|pick| pieces[pick % pieces.len()]).collect();
        let body = [r#"{"b":@}"#, r#"{"b":"@","c":1}"#, r#"[1,@,"and some more"]"#, r#"{"email":1@"#][place].replace('@', &text);
        let is_well_formed = serde_json::from_str::<serde::de::IgnoredAny>(&body).is_ok();
        prop_assert_eq!(read(&["/email"], JSON, &body).is_ok(), is_well_formed, "{}", body);
    }
}

#[test]
fn floods_of_empty_values_and_of_headers_are_refused() {
    assert_eq!(
        email(FORM, "email=&".repeat(20_000)),
        Err(Unreadable::ValuesTooLong)
    );
    let long = named(&format!("name={}", "n".repeat(60_000)), "");
    assert_eq!(email(MULTIPART, closed(long.repeat(8))), Ok(vec![]));
    assert!(matches!(
        email(MULTIPART, closed(long.repeat(9))),
        Err(Unreadable::MalformedMultipart(_))
    ));
}
