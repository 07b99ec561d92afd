//! A chunk step: turns each `id,amount` line of a file into a file in a spool folder, and after a
//! failure goes on from its last commit.
//!
//! `cargo run --example import_payments -- payments.csv spool`

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Seek, SeekFrom};
use std::path::PathBuf;

use pitcher::{
    Chunked, Config, Context, Error, Flow, ItemReader, Parameters, Pitcher, Result, StepSpec,
};

struct Lines {
    file: BufReader<File>,
    offset: u64,
}

impl ItemReader for Lines {
    type Item = Vec<u8>;

    fn read(&mut self) -> Result<Option<Vec<u8>>> {
        let mut line = Vec::new();
        self.offset += self.file.read_until(b'\n', &mut line)? as u64;
        Ok(Some(line).filter(|line| !line.is_empty()))
    }

    fn save(&self, context: &mut Context) {
        context.insert("offset".to_owned(), self.offset.into());
    }
}

fn parse(line: Vec<u8>) -> Result<Option<(u64, u64)>> {
    let line = String::from_utf8_lossy(&line);
    let payment = line
        .trim()
        .split_once(',')
        .and_then(|(id, amount)| id.parse().ok().zip(amount.parse().ok()));
    let (id, amount) =
        payment.ok_or_else(|| Error::Failed("a line is not `id,amount`".to_owned()))?;
    Ok((amount > 0).then_some((id, amount)))
}

pub fn flow(input: PathBuf, spool: PathBuf) -> Flow {
    let open = move |context: &Context| {
        let offset = context
            .get("offset")
            .and_then(serde_json::Value::as_u64)
            .unwrap_or(0);
        let mut file = BufReader::new(File::open(&input)?);
        file.seek(SeekFrom::Start(offset))?;
        Ok(Lines { file, offset })
    };
    // A file is named by its id, so writing a chunk twice does no harm.
    let write = move |payments: &[(u64, u64)]| {
        payments.iter().try_for_each(|(id, amount)| {
            Ok(fs::write(spool.join(id.to_string()), amount.to_string())?)
        })
    };
    let import = Chunked::new(open, parse, write)
        .commit_interval(10)
        .skip_limit(3);
    Flow::new("import").step(StepSpec::new("import", import))
}

fn main() -> Result<()> {
    let [_, input, spool] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err(Error::Usage(
            "give the file and the spool folder".to_owned(),
        ));
    };
    let pitcher =
        Pitcher::new(Config::load("pitcher.toml")?).with_flow(flow(input.into(), spool.into()))?;
    let summary = pitcher.run_job("import", &Parameters::default())?;
    println!("{summary}");
    summary.into_result()?;
    Ok(())
}
