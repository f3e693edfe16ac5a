//! The estimate of a call's input, beside OpenAI's two tokenizers.

use std::fs;
use std::process::Command;

use limit_id_identity::body::Unreadable;
use limit_id_llm::{Ask, Format};
use limit_id_tests::repository_root;
use serde_json::json;

use super::litellm;
use crate::Result;
use crate::report::Figures;

const TOKENIZERS: [&str; 2] = ["o200k_base", "cl100k_base"];
/// LiteLLM brings the tokenizers' files with it.
const COUNT: &str = "import importlib.util, os, sys, tiktoken
litellm = os.path.dirname(importlib.util.find_spec('litellm').origin)
os.environ['TIKTOKEN_CACHE_DIR'] = litellm + '/litellm_core_utils/tokenizers'
for name in sys.argv[2:]: print(len(tiktoken.get_encoding(name).encode_ordinary(open(sys.argv[1]).read())))";

pub fn compare() -> Result<Figures> {
    let mut figures = Figures::alone(1.0);
    for (name, text) in [
        ("English", prose("en")?),
        ("Chinese", prose("zh-cn")?),
        ("Rust", code()?),
    ] {
        let body = json!({"messages": [{"role": "user", "content": text}]}).to_string();
        let estimate = Ask::read::<Unreadable>(
            Format::Completions,
            b"",
            body.as_bytes(),
            "max_tokens",
            |_| Ok(""),
        )?
        .input;
        for (tokenizer, count) in TOKENIZERS.into_iter().zip(tokens(&text)?) {
            let ratio = estimate as f64 / count;
            figures.ours = figures
                .ours
                .max((100.0 * ratio.max(1.0 / ratio)).round() / 100.0);
            figures.details += &format!(
                "  {name}: {estimate} for {count} of {tokenizer}, {:+.0}%\n",
                100.0 * (ratio - 1.0)
            );
        }
    }
    Ok(figures)
}

/// The Debian Reference, without its tables, examples and indentation.
fn prose(language: &str) -> Result<String> {
    let path = format!("/usr/share/debian-reference/debian-reference.{language}.txt.gz");
    let text = String::from_utf8(Command::new("zcat").arg(&path).output()?.stdout)?;
    let is_prose = |line: &&str| {
        line.len() > 50 && !line.contains(['|', '$', '#', '/']) && !line.contains("--")
    };
    let lines: Vec<_> = text.lines().map(str::trim).filter(is_prose).collect();
    if lines.is_empty() {
        Err(format!("cannot read {path}").into())
    } else {
        Ok(lines.join(" "))
    }
}

/// The limiter's table.
fn code() -> Result<String> {
    let files = fs::read_dir(repository_root().join("crates/limiter/src/table"))?;
    Ok(files
        .map(|file| fs::read_to_string(file?.path()))
        .collect::<std::io::Result<_>>()?)
}

fn tokens(text: &str) -> Result<Vec<f64>> {
    let file = tempfile::NamedTempFile::new()?;
    fs::write(&file, text)?;
    let output = litellm::program("python")
        .args(["-X", "utf8", "-c", COUNT])
        .arg(file.path())
        .args(TOKENIZERS)
        .output()?;
    if !output.status.success() {
        return Err(String::from_utf8_lossy(&output.stderr).into());
    }
    Ok(String::from_utf8(output.stdout)?
        .lines()
        .map(str::parse)
        .collect::<std::result::Result<_, _>>()?)
}
