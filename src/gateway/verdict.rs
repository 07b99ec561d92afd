//! What a gateway's reply means.

/// What a reply means for one message.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    /// The gateway accepted the message.
    Sent,
    /// The message is wrong, and is not tried again.
    Rejected,
    /// The gateway is not taking messages. All of them wait, and no attempt is used up.
    Refused,
    /// As `Refused`, but a message that keeps getting this while others get through is rejected.
    RefusedOrWrong,
    /// The message may or may not have been accepted. `on_unknown` says whether it is sent again.
    Unknown,
    /// The message was not accepted, and may be next time. One that keeps getting this while others
    /// get through ends as `FAILED`.
    Retry,
    /// The gateway seems to have accepted the message, but the reply does not show that. The
    /// message is never sent again.
    Unreadable,
}

impl Verdict {
    /// Returns what an HTTP status means when nothing else is known.
    pub fn of_status(status: u16) -> Self {
        match status {
            200..300 => Self::Sent,
            403 | 404 => Self::RefusedOrWrong,
            300..400 | 401 | 402 | 405 | 407 | 429 | 503 => Self::Refused,
            408 | 409 => Self::Unknown,
            400..500 => Self::Rejected,
            _ => Self::Unknown,
        }
    }

    /// Returns whether the request got through, which shows that the gateway works. A rejection
    /// gets through too.
    pub(super) fn got_through(self) -> bool {
        matches!(self, Self::Sent | Self::Rejected | Self::Unreadable)
    }

    pub(super) fn leaves_doubt(self) -> bool {
        matches!(self, Self::Unknown | Self::Unreadable)
    }
}

/// What a reply means for all the messages of a request.
#[derive(Debug, Clone)]
pub enum Judgement {
    /// The verdict is the same for all. A rejected batch is split to find the wrong message.
    All(Verdict),
    /// There is a verdict for each message in order, with the part of the reply that is about it.
    Each(Vec<(Verdict, String)>),
}
