//! A `Source` of your own: each `*.json` file in a folder is a row.
//!
//! `cargo run --example own_source -- pitcher.toml FOLDER` runs the job `pitch`, which needs no
//! `[jobs.pitch.source]`. Write each file under another name first, and never change it.

use std::fs;
use std::path::PathBuf;

use pitcher::{
    Config, Ended, Key, KeyPart, Message, Page, Parameters, Permit, Pitcher, Result, Row, Scan,
    Source,
};

pub struct Spool(pub PathBuf);

impl Spool {
    fn names(&self) -> Result<Vec<String>> {
        let mut names = Vec::new();
        for entry in fs::read_dir(&self.0)? {
            names.extend(
                entry?
                    .file_name()
                    .into_string()
                    .ok()
                    .filter(|name| name.ends_with(".json")),
            );
        }
        names.sort();
        Ok(names)
    }

    fn is_there(&self, row: &Row) -> bool {
        fs::read_to_string(self.0.join(row.key.to_string()))
            .is_ok_and(|json| json.trim() == &*row.payload)
    }
}

fn key(name: &str) -> Key {
    [KeyPart::Text(name.into())].into_iter().collect()
}

impl Source for Spool {
    fn columns(&self) -> Vec<String> {
        ["id", "phone", "msg"].map(String::from).to_vec()
    }

    fn read(&self, scan: &Scan<'_>) -> Result<Page> {
        let (after, through) = (
            scan.after.map(Key::to_string),
            scan.through.map(Key::to_string),
        );
        let mut names = self.names()?;
        names.retain(|name| {
            after.as_ref().is_none_or(|after| name > after)
                && through.as_ref().is_none_or(|last| name <= last)
        });
        let mut page = Page {
            more_after: names.get(scan.rows).map(|_| key(&names[scan.rows - 1])),
            ..Page::default()
        };
        for name in names
            .iter()
            .take(scan.rows)
            .filter(|name| !(scan.is_held)(&key(name)))
        {
            page.rows.push(Row::new(
                key(name),
                fs::read_to_string(self.0.join(name))?.trim(),
            ));
        }
        Ok(page)
    }

    fn last_key(&self) -> Result<Option<Key>> {
        Ok(self.names()?.last().map(|name| key(name)))
    }

    fn count(&self) -> Result<u64> {
        Ok(self.names()?.len() as u64)
    }

    fn still_there(&self, messages: &[&Message]) -> Result<Vec<bool>> {
        Ok(messages
            .iter()
            .map(|message| self.is_there(&message.row))
            .collect())
    }

    fn remove(&self, ended: &[Ended<'_>], permit: &Permit) -> Result<()> {
        for row in ended
            .iter()
            .map(|ended| &ended.message.row)
            .filter(|row| self.is_there(row))
        {
            permit.require()?;
            fs::remove_file(self.0.join(row.key.to_string()))?;
        }
        Ok(())
    }
}

fn main() -> Result<()> {
    let [_, config, folder] = &Vec::from_iter(std::env::args())[..] else {
        return Err(pitcher::Error::Usage(
            "usage: own_source CONFIG FOLDER".to_owned(),
        ));
    };
    let pitcher = Pitcher::new(Config::load(config)?).with_source("pitch", Spool(folder.into()));
    let summary = pitcher.run_job("pitch", &Parameters::default())?;
    println!("{summary}");
    summary.into_result()?;
    Ok(())
}
