//! Picks the code that speaks to a gateway, by its `kind`.

use std::sync::Arc;

use super::protocol::Gateway;
use super::token::TokenCache;
use super::{fcm, generic, oauth2, recoded, rules, signed, solapi, twilio, ums};
use crate::config::{GatewayKind, GatewaySettings};
use crate::error::Result;

/// Returns the gateway that `settings` describe, or `own` in its place. Its rules and `oauth2` apply to
/// both.
pub(crate) fn build(
    settings: &GatewaySettings,
    own: Option<Arc<dyn Gateway>>,
    tokens: &Arc<TokenCache>,
) -> Result<Arc<dyn Gateway>> {
    let kind = match own {
        Some(own) => oauth2::wrap(own, settings, tokens)?,
        None => {
            let recoded = recoded::wrap(built_in(settings, tokens)?, settings)?;
            // Signing comes last, so that a wait for a token does not make its time stale.
            signed::wrap(oauth2::wrap(recoded, settings, tokens)?, settings)?
        }
    };
    Ok(if settings.rules().next().is_some() {
        Arc::new(rules::RuledGateway::new(kind, settings))
    } else {
        kind
    })
}

fn built_in(settings: &GatewaySettings, tokens: &Arc<TokenCache>) -> Result<Arc<dyn Gateway>> {
    Ok(match settings.kind {
        GatewayKind::Http => Arc::new(generic::GenericHttp::new(settings)?),
        GatewayKind::Ums => Arc::new(ums::Ums::new(settings)?),
        GatewayKind::Solapi => Arc::new(solapi::Solapi::new(settings)?),
        GatewayKind::Twilio => Arc::new(twilio::Twilio::new(settings)?),
        GatewayKind::Fcm => Arc::new(fcm::Fcm::new(settings, tokens.clone())?),
        GatewayKind::Smtp => return Err(settings.location.error("it does not speak HTTP")),
    })
}
