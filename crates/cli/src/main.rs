use clap::Parser;
use limit_id_cli::{Arguments, harmless_lines, run};
use std::io::{self, Write};
use std::process::ExitCode;

fn main() -> ExitCode {
    let mut output = io::BufWriter::new(io::stdout().lock());
    match run(Arguments::parse().command, &mut output)
        .and_then(|code| Ok(output.flush().map(|()| code)?))
    {
        Ok(code) => code,
        Err(error)
            if error
                .downcast_ref::<io::Error>()
                .is_some_and(|it| it.kind() == io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("limit-id: {}", harmless_lines(&error.to_string()));
            ExitCode::from(2)
        }
    }
}
