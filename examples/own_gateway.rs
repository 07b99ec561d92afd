//! A `Gateway` of your own, for a service that takes a line of text and answers `OK` or `ERR`.
//!
//! `cargo run --example own_gateway -- pitcher.toml URL` runs the job `pitch` with it in place of
//! `[gateways.main]`. pitcher still does the concurrency, the retries and the pauses.

use pitcher::http::Request;
use pitcher::{
    Config, Gateway, Judgement, Message, Parameters, Pitcher, Reply, Result, Unbuilt, Verdict,
};

pub struct LineProtocol {
    pub url: String,
}

#[derive(serde::Deserialize)]
struct Sms {
    phone: String,
    msg: String,
}

impl Gateway for LineProtocol {
    fn request(&self, messages: &[&Message]) -> Result<Request<Vec<u8>>, Unbuilt> {
        let mut lines = String::new();
        for message in messages {
            let sms: Sms =
                serde_json::from_str(message.payload()).map_err(|error| error.to_string())?;
            lines += &format!("{} {:?} {:?}\n", message.id, sms.phone, sms.msg);
        }
        Request::post(&self.url)
            .body(lines.into_bytes())
            .map_err(|error| Unbuilt::NotNow(error.to_string()))
    }

    fn judge(&self, reply: &Reply, _: &[&Message]) -> Judgement {
        Judgement::All(
            match (Verdict::of_status(reply.status), reply.text().as_ref()) {
                (Verdict::Sent, "OK") => Verdict::Sent,
                (Verdict::Sent, "ERR no credit") => Verdict::Refused,
                (Verdict::Sent, text) if text.starts_with("ERR") => Verdict::Rejected,
                (Verdict::Sent, _) => Verdict::Unreadable,
                (verdict, _) => verdict,
            },
        )
    }
}

fn main() -> Result<()> {
    let [_, config, url] = &Vec::from_iter(std::env::args())[..] else {
        return Err(pitcher::Error::Usage(
            "usage: own_gateway CONFIG URL".to_owned(),
        ));
    };
    let pitcher =
        Pitcher::new(Config::load(config)?).with_gateway("main", LineProtocol { url: url.clone() });
    println!("{}", pitcher.run_job("pitch", &Parameters::default())?);
    Ok(())
}
