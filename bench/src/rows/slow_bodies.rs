//! A search for the bodies that are dearest to read. A body is a frame, filled with a unit of a few
//! pieces. The search changes the dearest units that it has found, and keeps what is dearer still.

use fastrand::Rng;
use limit_id_tests::body::{FORM, JSON, MULTIPART};
use limit_id_tests::{Connection, Request};

use super::Row;
use crate::Result;
use crate::process::cpu_nanoseconds;
use crate::report::{Figures, Target};
use crate::server::{Config, Limiter, Server};

pub const ROWS: &[Row] = &[Row {
    name: "slow-bodies",
    description: "a worker's time to proxy the dearest body of 16 MB that a search finds, over that for prose",
    unit: "ratio",
    target: Target::AtMost {
        must: 4.0,
        goal: 4.0,
    },
    measure: |_| search_all(),
}];

const SEED: u64 = 26;
const MUTATIONS: usize = 150;
/// How many of the dearest shapes are mutated, and measured at full size in the end.
const KEPT: usize = 5;
const SEARCH_SIZE: usize = 500_000;
const FULL_SIZE: usize = 16_000_000;

const PROSE: &str = "A sentence that the user has typed, with a few more words after its comma. ";

/// What stands before and after the units, and what they are made of.
type Frame = (&'static str, &'static [&'static str], &'static str);

#[rustfmt::skip]
const MEMBERS: &[&str] = &[
    r#""":0,"#, r#""é":0,"#, r#""ſ":0,"#, r#""\u00e9":0,"#, r#""\n":0,"#, r#""e":"","#, r#""a":{},"#,
    r#""a":[],"#, r#""mode":0,"#, r#""max_tokenz":0,"#, r#""email":null,"#, r#""email":"","#,
    r#""EMAIL":[],"#, r#""url":"","#, r#""tools":{},"#, r#""\ud800":0,"#, r#""a":{"":{"":0}},"#, " ",
];
#[rustfmt::skip]
const ELEMENTS: &[&str] = &[
    "0,", "-1,", "1e9,", "0.1,", r#""","#, r#""a","#, r#""é","#, r#""\n","#, r#""\ud800","#, "[],", "{},",
    "[[[[[[[[]]]]]]]],", r#"{"":0},"#, r#"{"email":null},"#, "null,", "true,", " ",
];
#[rustfmt::skip]
const LETTERS: &[&str] = &[
    "a", " ", "[", "é", "ſ", "\u{307}", "字", "ກ", "😀", r"\n", r"\\", r#"\""#, r"\u0307", r"\u002B",
    r"\u5b57", r"\ud83d\ude00", r"\ud800",
];
const JSON_FRAMES: &[Frame] = &[
    (r#"{"text":""#, LETTERS, r#""}"#),
    ("{", MEMBERS, r#""z":0}"#),
    (r#"{"options":{"#, MEMBERS, r#""z":0}}"#),
    (r#"{"stream_options":{"#, MEMBERS, r#""z":0}}"#),
    (r#"{"messages":[{"#, MEMBERS, r#""z":0}]}"#),
    ("[", ELEMENTS, "0]"),
    (r#"{"prompt":["#, ELEMENTS, "0]}"),
    (r#"{"email":["#, ELEMENTS, "0]}"),
    (r#"{"email":["#, ELEMENTS, r#""\ud800"]}"#),
    (r#"{"a":["#, ELEMENTS, "!]}"),
    (r#"{""#, LETTERS, r#"":0}"#),
    (r#"{"data":""#, LETTERS, r#""}"#),
    (r#"{"email":""#, LETTERS, r#""}"#),
    (r#"{"model":""#, LETTERS, r#""}"#),
];

#[rustfmt::skip]
const PAIRS: &[&str] = &[
    "&", "=", ";", "]", "[", "a", "+", "%", "%41", "%5D", "e", "emai", "email=&", "email=;", "=]=", "=&",
];
const FORM_FRAMES: &[Frame] = &[
    ("text=", PAIRS, ""),
    ("", PAIRS, "=a"),
    ("email=", PAIRS, ""),
];

#[rustfmt::skip]
const LINES: &[&str] = &[
    "\r\n", "\r", "\n", "-", "--B", "\r\n--B", "--B0", "a", "n", "name", "name=", ";", " ", "\\", "%41", "[",
    "charset", "charset=utf8;", "\r\na:",
];
const MULTIPART_FRAMES: &[Frame] = &[
    (
        "--B0\r\nContent-Disposition: form-data; name=\"text\"\r\n\r\n",
        LINES,
        "\r\n--B0--\r\n",
    ),
    (
        "--B0\r\nContent-Disposition: form-data; name=\"a\";",
        LINES,
        "\r\n\r\na\r\n--B0--\r\n",
    ),
    (
        "--B0\r\nContent-Disposition: form-data; name=\"",
        LINES,
        "\"\r\n\r\na\r\n--B0--\r\n",
    ),
    (
        "--B0\r\nContent-Disposition: form-data; name=\"email\"\r\nContent-Type: a/b;",
        LINES,
        "\r\n\r\na\r\n--B0--\r\n",
    ),
    ("", LINES, "\r\n--B0--\r\n"),
    ("--B0", LINES, "--\r\n"),
];

/// Its path, which starts with its zone's name, and what it reads. The first frame holds the prose.
type Reader = (&'static str, &'static str, &'static [Frame]);

const READERS: [Reader; 7] = [
    ("/call/completions", JSON, JSON_FRAMES),
    ("/call/api/chat", JSON, JSON_FRAMES),
    ("/call/audio/transcriptions", MULTIPART, MULTIPART_FRAMES),
    ("/json", JSON, JSON_FRAMES),
    ("/length", JSON, JSON_FRAMES),
    ("/form", FORM, FORM_FRAMES),
    ("/form/multipart", MULTIPART, MULTIPART_FRAMES),
];

const HTTP: &str = "client_max_body_size 0;
    limit_id_key   $json json=/email as=email max_body=16m;
    limit_id_key   $form form=email as=email max_body=16m;
    limit_id_field $length json=/email length max_body=16m;
    limit_id_zone  all zone=call:1m quota=1000000000000/1s unit=tokens;
    limit_id_zone  $json zone=json:1m quota=1000000/1s;
    limit_id_zone  $form zone=form:1m quota=1000000/1s;
    limit_id_zone  $length zone=length:1m quota=1000000/1s;";

/// It takes all of a body before it answers, as an application does.
const UPSTREAM: Limiter = Limiter {
    http: "client_max_body_size 0;",
    location: "mirror /nothing; location /nothing { mirror off; return 204; }",
};

#[derive(Clone)]
struct Shape {
    frame: Frame,
    unit: Vec<&'static str>,
    /// Its pieces come in random order, which a processor cannot predict.
    is_shuffled: bool,
}

impl Shape {
    fn body(&self, size: usize) -> String {
        let (start, _, end) = self.frame;
        let (mut body, mut random) = (start.to_owned(), Rng::with_seed(SEED));
        while body.len() < size {
            for piece in &self.unit {
                body += match self.is_shuffled {
                    true => self.unit[random.usize(..self.unit.len())],
                    false => piece,
                };
            }
        }
        body + end
    }

    fn mutated(mut self, random: &mut Rng) -> Self {
        let pieces = self.frame.1;
        let (piece, at) = (
            pieces[random.usize(..pieces.len())],
            random.usize(..self.unit.len()),
        );
        match random.u8(..5) {
            0 => self.is_shuffled = !self.is_shuffled,
            1 if self.unit.len() > 1 => _ = self.unit.remove(at),
            2 => self.unit[at] = piece,
            _ => {
                self.unit.insert(at, piece);
                self.is_shuffled |= random.bool();
            }
        }
        self
    }
}

fn search_all() -> Result<Figures> {
    let upstream = Server::start(&Config::new(&[UPSTREAM]))?;
    let pass = format!("proxy_pass http://{};", upstream.address(0));
    let locations = ["call", "json", "length", "form"]
        .map(|zone| format!("location /{zone} {{ limit_id zone={zone}; {pass} }}"));
    let nginx = Server::start(&Config::new(&[Limiter {
        http: HTTP,
        location: &locations.concat(),
    }]))?;
    let mut figures = Figures::alone(0.0);
    for reader in READERS {
        let prose = Shape {
            frame: reader.2[0],
            unit: vec![PROSE],
            is_shuffled: false,
        };
        let usual = cost(&nginx, reader, &prose, FULL_SIZE)?;
        figures.details += &format!("  {}: prose takes {usual:.1} ns a byte\n", reader.0);
        for shape in search(&nginx, reader)? {
            let ratio = cost(&nginx, reader, &shape, FULL_SIZE)? / usual;
            figures.ours = figures.ours.max((10.0 * ratio).round() / 10.0);
            let ((start, _, end), unit) = (shape.frame, &shape.unit);
            let order = if shape.is_shuffled { " shuffled" } else { "" };
            figures.details +=
                &format!("    {ratio:.1} times: {start:?} {unit:?}{order} {end:?}\n");
        }
    }
    Ok(figures)
}

/// Begins with each piece alone in each frame. It keeps at most one shape of a frame.
fn search(nginx: &Server, reader: Reader) -> Result<Vec<Shape>> {
    let mut dearest: Vec<(f64, Shape)> = Vec::new();
    let try_shape = |dearest: &mut Vec<(f64, Shape)>, shape: Shape| -> Result<()> {
        let found = cost(nginx, reader, &shape, SEARCH_SIZE)?;
        match dearest.iter_mut().find(|it| it.1.frame == shape.frame) {
            Some(known) if known.0 < found => *known = (found, shape),
            Some(_) => {}
            None => dearest.push((found, shape)),
        }
        dearest.sort_by(|a, b| b.0.total_cmp(&a.0));
        dearest.truncate(KEPT);
        Ok(())
    };
    for &frame in reader.2 {
        let units = frame.1.iter().map(|&piece| vec![piece]);
        for unit in units.chain([frame.1.to_vec()]) {
            let is_shuffled = unit.len() > 1;
            try_shape(
                &mut dearest,
                Shape {
                    frame,
                    unit,
                    is_shuffled,
                },
            )?;
        }
    }
    let mut random = Rng::with_seed(SEED);
    for _ in 0..MUTATIONS {
        let parent = dearest[random.usize(..dearest.len())].1.clone();
        try_shape(&mut dearest, parent.mutated(&mut random))?;
    }
    Ok(dearest.into_iter().map(|(_, shape)| shape).collect())
}

/// In nanoseconds for each byte: the least of a few tries, since other work can only add to one.
fn cost(nginx: &Server, reader: Reader, shape: &Shape, size: usize) -> Result<f64> {
    let (path, content_type, _) = reader;
    let request = Request::post(path, shape.body(size)).header("Content-Type", content_type);
    let mut least = f64::MAX;
    for _ in 0..if size == FULL_SIZE { 4 } else { 2 } {
        let mut connection = Connection::open(nginx.address(0));
        let before = cpu_nanoseconds(nginx.pid())?;
        connection.try_send(&request)?;
        // The kernel adds up a process's time when that sleeps.
        Connection::open(nginx.address(0)).try_send("/")?;
        least = least.min((cpu_nanoseconds(nginx.pid())? - before) / size as f64);
    }
    Ok(least)
}
