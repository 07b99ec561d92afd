//! Hands one e-mail to a server, and says what a failure means.
//!
//! The commands are given one by one, because what a failure means depends on how far they came.

use std::error::Error as _;
use std::time::Instant;

use lettre::Address;
use lettre::transport::smtp::Error as SmtpError;
use lettre::transport::smtp::client::SmtpConnection;
use lettre::transport::smtp::commands::{Data, Mail, Rcpt};
use lettre::transport::smtp::extension::MailParameter;

use crate::gateway::Verdict;

const CLOSING: u16 = 421;
const LOGIN_REQUIRED: u16 = 530;
/// An enhanced status code that starts so is about the server's policy, such as who may relay.
const POLICY_CODE: &str = "5.7.";

/// What was being given to the server.
#[derive(Debug, Clone, Copy, PartialEq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub(super) enum SubmissionStage {
    Sender,
    Recipient,
    #[strum(to_string = "DATA command")]
    DataCommand,
    /// Only from here on can the e-mail have been accepted.
    Content,
}

pub(super) enum SubmissionFailure {
    /// There is no connection, for this reason.
    Unreachable(String),
    /// The time for writing had passed, so the content was not written.
    TooLate,
    NoReply(SubmissionStage, String),
    Declined {
        stage: SubmissionStage,
        code: u16,
        text: String,
    },
}

/// Returns the server's reply, which usually names the e-mail's id in its queue.
pub(super) fn submit(
    connection: &mut SmtpConnection,
    email: &lettre::Message,
    not_after: Instant,
) -> Result<String, SubmissionFailure> {
    let failed_at = |stage| move |error| SubmissionFailure::of(stage, &error);
    let envelope = email.envelope();
    let mut addresses = envelope.to().iter().chain(envelope.from());
    let needs_utf8 = addresses.any(|address: &Address| !AsRef::<str>::as_ref(address).is_ascii());
    let parameters = Vec::from_iter(needs_utf8.then_some(MailParameter::SmtpUtfEight));
    connection
        .command(Mail::new(envelope.from().cloned(), parameters))
        .map_err(failed_at(SubmissionStage::Sender))?;
    for recipient in envelope.to() {
        connection
            .command(Rcpt::new(recipient.clone(), Vec::new()))
            .map_err(failed_at(SubmissionStage::Recipient))?;
    }
    let content = email.formatted();
    let go_ahead = connection
        .command(Data)
        .map_err(failed_at(SubmissionStage::DataCommand))?;
    if !go_ahead.has_code(354) {
        // Such a server would read the lines of the content as commands.
        let cause = format!("it answered {} in place of 354", go_ahead.code());
        return Err(SubmissionFailure::NoReply(
            SubmissionStage::DataCommand,
            cause,
        ));
    }
    if Instant::now() >= not_after {
        return Err(SubmissionFailure::TooLate);
    }
    let reply = connection
        .message(&content)
        .map_err(failed_at(SubmissionStage::Content))?;
    let text = Vec::from_iter(reply.message()).join(" ");
    if !reply.has_code(250) {
        let cause = format!("it answered {} in place of 250", reply.code());
        return Err(SubmissionFailure::NoReply(SubmissionStage::Content, cause));
    }
    Ok(format!("250 {text}"))
}

impl SubmissionFailure {
    fn of(stage: SubmissionStage, error: &SmtpError) -> Self {
        match error.status() {
            Some(code) => Self::Declined {
                stage,
                code: code.into(),
                text: error.source().map(ToString::to_string).unwrap_or_default(),
            },
            None if error.is_timeout() => Self::NoReply(stage, "timed out".to_owned()),
            None => Self::NoReply(stage, error.to_string()),
        }
    }

    /// Returns whether this is how a connection fails that the server closed while it was idle.
    pub fn may_be_from_idling(&self) -> bool {
        matches!(
            self,
            Self::NoReply(SubmissionStage::Sender, _)
                | Self::Declined {
                    stage: SubmissionStage::Sender,
                    code: CLOSING,
                    ..
                }
        )
    }

    pub fn verdict(&self) -> Verdict {
        match self {
            Self::NoReply(SubmissionStage::Content, _) => Verdict::Unknown,
            Self::NoReply(..) | Self::Unreachable(_) | Self::TooLate => Verdict::Refused,
            Self::Declined { stage, code, text } => match (stage, *code) {
                (_, CLOSING | LOGIN_REQUIRED) | (SubmissionStage::Sender, ..500) => {
                    Verdict::Refused
                }
                (_, ..500) => Verdict::Retry,
                // A sender that is not allowed, or a refusal to relay, may be true of every row.
                (SubmissionStage::Sender, _) => Verdict::RefusedOrWrong,
                _ if text.starts_with(POLICY_CODE) => Verdict::RefusedOrWrong,
                _ => Verdict::Rejected,
            },
        }
    }

    /// Returns what may be logged, which leaves out the text of a reply about a message.
    pub fn summary(&self) -> String {
        match self {
            Self::Unreachable(cause) => cause.clone(),
            Self::TooLate => "the lease ran out first".to_owned(),
            Self::NoReply(stage, cause) => format!("no reply to the {stage}: {cause}"),
            Self::Declined { stage, code, .. } => format!("SMTP {code} for the {stage}"),
        }
    }

    /// Returns what is stored with the message.
    pub fn response(&self) -> String {
        match self {
            Self::Declined { text, .. } => format!("{}: {text}", self.summary()),
            _ => self.summary(),
        }
    }
}
