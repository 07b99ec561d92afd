//! A thread that makes one request after another. It takes the dispatcher's lock once for each.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;
use ureq::http::{HeaderName, Method, Request, header};

use super::dispatcher::{Dispatcher, NextSend, State};
use super::health::Sample;
use super::http::Client;
use super::send_queue::{Answer, PendingMessage};
use super::{Judgement, Protocol, Unbuilt, Verdict};
use crate::error::Result;
use crate::message::Message;
use crate::secret;

const PANICKED: &str = "the gateway's code panicked";
const STACK: usize = 1 << 20;
/// How many bytes of a reply are kept with a result.
const LONGEST_RESPONSE: usize = 1000;

pub(crate) fn spawn(dispatcher: &Dispatcher, state: &mut State) {
    let dispatcher = dispatcher.clone();
    let builder = std::thread::Builder::new()
        .name("sender".to_owned())
        .stack_size(STACK);
    match builder.spawn(move || work(&dispatcher)) {
        Ok(_) => state.workers += 1,
        Err(error) => log::debug!("cannot start sender {}: {error}", state.workers + 1),
    }
}

fn work(dispatcher: &Dispatcher) {
    crate::system::yield_to_wakers();
    let shared = &dispatcher.0;
    let client = shared.clients.client();
    let (mut parcels, mut tried) = (Vec::new(), Tried::default());
    let mut state = shared.state.lock();
    while let Some((lane, not_after, started)) = await_turn(dispatcher, &mut state) {
        if state.health.needs_check(started) {
            check_health(&client, &mut state, lane, not_after);
            continue;
        }
        let lane = &mut state.lanes[lane];
        lane.take(dispatcher.batch(), &mut parcels);
        if parcels.is_empty() {
            continue;
        }
        let (lane, protocol) = (lane.id, lane.protocol.clone());
        state.requests += 1;
        state.starting(started, parcels.len(), shared.settings.rate);
        dispatcher.wake_sender(&mut state, started);

        let (ended, wall_micros) = MutexGuard::unlocked(&mut state, || {
            let messages: smallvec::SmallVec<[&Message; 1]> =
                parcels.iter().map(PendingMessage::message).collect();
            let attempt =
                AssertUnwindSafe(|| tried.attempt(&client, &protocol, &messages, not_after));
            if catch_unwind(attempt).is_err() {
                tried.fill(Verdict::Unreadable, PANICKED.into(), messages.len(), true);
            }
            let ended = Instant::now();
            if tried.verdict_on_gateway().is_some() {
                shared.latency.observe((ended - started).as_secs_f64());
            }
            (ended, chrono::Utc::now().timestamp_micros())
        });

        state.requests -= 1;
        let State { lanes, health, .. } = &mut *state;
        let mut lane = lanes.iter_mut().find(|open| open.id == lane);
        if let Some(verdict) = tried.verdict_on_gateway() {
            let (message_id, first_try) = (parcels[0].message().id, parcels[0].is_untried());
            let (retry_after, summary) = (tried.retry_after, tried.summary.as_str());
            let last_try = parcels[0].is_on_last_try(shared.settings.on_unknown);
            health.record(&Sample {
                verdict,
                last_try,
                message_id,
                first_try,
                started,
                ended,
                retry_after,
                summary,
            });
            if let Some(lane) = &mut lane {
                *if verdict.is_pass() {
                    &mut lane.last_pass
                } else {
                    &mut lane.last_failure
                } = Some(ended);
            }
        } else {
            health.forget_check();
        }
        for (parcel, answer) in parcels.drain(..).zip(tried.answers.drain(..)) {
            if let Some(lane) = &mut lane {
                lane.answered(
                    parcel,
                    answer,
                    health.mark(started, ended),
                    ended,
                    wall_micros,
                );
            }
        }
    }
    state.workers -= 1;
}

/// Asks the gateway with `OPTIONS`, at the address of a waiting message. A proxy with nothing behind it answers
/// that with a 5xx too, and any other answer comes from a server.
fn check_health(
    client: &Client,
    state: &mut MutexGuard<'_, State>,
    lane: usize,
    not_after: Instant,
) {
    let lane = &state.lanes[lane];
    let (Some(parcel), protocol) = (
        lane.any_parcel().map(PendingMessage::copy),
        lane.protocol.clone(),
    ) else {
        return;
    };
    state.is_checking = true;
    state.requests += 1;
    let failure = MutexGuard::unlocked(state, || {
        let request = match build(&protocol, &[parcel.message()]) {
            Ok(request) => options_in_place_of(request)?,
            // A message that makes no request cannot be left in doubt, so it may be tried at once.
            Err(Unbuilt::Wrong(_)) => return None,
            Err(Unbuilt::NotNow(cause)) => {
                return Some(
                    protocol
                        .privacy
                        .about(parcel.message().payload())
                        .clean(&cause),
                );
            }
        };
        match client.send(request, not_after) {
            // 501 is how some servers say that they have no `OPTIONS`.
            Ok(reply) => (reply.status >= 500 && reply.status != 501)
                .then(|| format!("HTTP {}", reply.status)),
            Err(failure) => Some(failure.cause),
        }
    });
    state.requests -= 1;
    state.is_checking = false;
    state.health.checked(failure.as_deref(), Instant::now());
}

/// It has no query and no body, so even a server that ignores the method gets no message. It keeps the
/// credentials, which a proxy may want before it asks the server.
fn options_in_place_of(request: Request<Vec<u8>>) -> Option<Request<Vec<u8>>> {
    let (mut head, _) = request.into_parts();
    head.method = Method::OPTIONS;
    head.uri = head.uri.to_string().split('?').next()?.parse().ok()?;
    let is_credential =
        |name: &HeaderName| secret::is_credential(name.as_str()) && name != "idempotency-key";
    let kept = head
        .headers
        .iter()
        .filter(|(name, _)| is_credential(name) || *name == header::HOST);
    head.headers = kept
        .map(|(name, value)| (name.clone(), value.clone()))
        .collect();
    Some(Request::from_parts(head, Vec::new()))
}

/// A panic here leaves no doubt, since nothing has been sent.
fn build(protocol: &Protocol, messages: &[&Message]) -> Result<Request<Vec<u8>>, Unbuilt> {
    catch_unwind(AssertUnwindSafe(|| protocol.gateway.request(messages)))
        .unwrap_or_else(|_| Err(Unbuilt::Wrong(PANICKED.to_owned())))
}

/// `None` once this worker's connection is too old to use again.
fn await_turn(
    dispatcher: &Dispatcher,
    state: &mut MutexGuard<'_, State>,
) -> Option<(usize, Instant, Instant)> {
    let mut now = Instant::now();
    let retire_at = now + dispatcher.settings().keep_alive.max(Duration::from_secs(1));
    loop {
        let wake_at = match state.turn(now) {
            NextSend::Now { lane, not_after } => return Some((lane, not_after, now)),
            NextSend::At(time) => time.min(retire_at),
            NextSend::Later => retire_at,
        };
        if now >= retire_at {
            return None;
        }
        state.idle_workers += 1;
        dispatcher.0.work.wait_until(state, wake_at);
        state.idle_workers -= 1;
        now = Instant::now();
    }
}

/// What came of one request. Its buffers serve the next.
#[derive(Default)]
struct Tried {
    answers: Vec<Answer>,
    retry_after: Option<Duration>,
    /// For logs, so without the reply's body, which may quote the message.
    summary: String,
}

impl Tried {
    fn attempt(
        &mut self,
        client: &Client,
        protocol: &Protocol,
        messages: &[&Message],
        not_after: Instant,
    ) {
        let Protocol { gateway, privacy } = protocol;
        let censor = privacy.redacting(messages.iter().map(|message| message.payload()));
        let kept = |response: &str| {
            kept(&censor.hide(&response[..response.floor_char_boundary(LONGEST_RESPONSE * 16)]))
        };
        self.retry_after = None;
        let request = match build(protocol, messages) {
            Ok(request) => request,
            Err(Unbuilt::NotNow(cause)) => {
                self.summary = censor.clean(&cause);
                return self.fill(Verdict::Refused, kept(&cause), messages.len(), true);
            }
            Err(Unbuilt::Wrong(cause)) => {
                return self.fill(
                    Verdict::Rejected,
                    kept(&format!("cannot be rendered: {cause}")),
                    messages.len(),
                    false,
                );
            }
        };
        let reply = match client.send(request, not_after) {
            Ok(reply) => reply,
            Err(failure) => {
                let verdict = if failure.may_have_arrived {
                    Verdict::Unknown
                } else {
                    Verdict::Refused
                };
                self.summary = censor.clean(&failure.cause);
                return self.fill(verdict, kept(&failure.cause), messages.len(), true);
            }
        };
        let described = |verdict, text: &str| match verdict {
            Verdict::Sent => kept(text),
            Verdict::Unreadable => kept(
                format!("HTTP {}, but {}: {text}", reply.status, reply.obstacle())
                    .trim_end_matches([':', ' ']),
            ),
            _ if text.is_empty() => format!("HTTP {}", reply.status).into(),
            _ => kept(&format!("HTTP {}: {text}", reply.status)),
        };
        self.answers.clear();
        match gateway.judge(&reply, messages) {
            Judgement::Each(verdicts) if verdicts.len() == messages.len() => {
                self.answers
                    .extend(verdicts.into_iter().map(|(verdict, text)| Answer {
                        verdict,
                        response: described(verdict, &text),
                        shared_by: 1,
                        requested: true,
                    }));
            }
            Judgement::Each(_) => self.fill(
                Verdict::Unreadable,
                described(Verdict::Unreadable, &reply.text()),
                messages.len(),
                true,
            ),
            Judgement::All(verdict) => self.fill(
                verdict,
                described(verdict, &reply.text()),
                messages.len(),
                true,
            ),
        }
        if self
            .answers
            .iter()
            .any(|answer| answer.verdict != Verdict::Sent)
        {
            self.retry_after = reply.retry_after();
            self.summary = match reply.status {
                200..300 => format!("HTTP {} with a body that is not a success", reply.status),
                300..400 => format!(
                    "HTTP {}, a redirect; set `url` to where it leads",
                    reply.status
                ),
                status => format!("HTTP {status}"),
            };
        }
    }

    fn fill(&mut self, verdict: Verdict, response: Box<str>, shared_by: usize, requested: bool) {
        self.answers.clear();
        let responses = std::iter::repeat_n(response, shared_by);
        self.answers.extend(responses.map(|response| Answer {
            verdict,
            response,
            shared_by,
            requested,
        }));
    }

    /// What the request says about the gateway: any message that got through speaks for it.
    fn verdict_on_gateway(&self) -> Option<Verdict> {
        let first = self.answers.first().filter(|answer| answer.requested)?;
        let sent = self
            .answers
            .iter()
            .any(|answer| answer.verdict == Verdict::Sent);
        Some(if sent { Verdict::Sent } else { first.verdict })
    }
}

/// Text that any database stores, with no secret that the gateway may have echoed.
fn kept(response: &str) -> Box<str> {
    let masked = secret::mask(response);
    let short = &masked[..masked.floor_char_boundary(LONGEST_RESPONSE)];
    if short.contains('\0') {
        short.replace('\0', "").into()
    } else {
        short.into()
    }
}
