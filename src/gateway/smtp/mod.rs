//! Gateways of the kind `smtp`, which hand each message to a mail server as one e-mail.

mod email;
mod server;
mod submission;
mod transport;

pub(super) use self::server::MailServer;
pub(super) use self::transport::SmtpTransport;
