//! Headless Chromium, through ChromeDriver.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::{Server, agent, until};

pub struct Browser {
    session: String,
    _driver: Server,
}

fn post(url: &str, body: Value) -> Result<Value, String> {
    let mut reply = agent()
        .post(url)
        .send(body.to_string())
        .map_err(|error| error.to_string())?;
    let mut answer: Value = serde_json::from_reader(reply.body_mut().as_reader()).unwrap();
    if reply.status().is_success() {
        Ok(answer["value"].take())
    } else {
        Err(answer.to_string())
    }
}

impl Browser {
    pub fn start() -> Self {
        let driver = Server::new("chromedriver").started(&[]);
        let mut arguments = vec![
            "--headless",
            "--disable-gpu",
            "--window-size=1280,960",
            "--no-proxy-server",
            "--disable-background-networking",
            "--disable-component-update",
            // It looks up no name, and `site.test` stands for another site on this machine.
            "--host-resolver-rules=MAP site.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        ];
        arguments.extend(nix::unistd::geteuid().is_root().then_some("--no-sandbox"));
        let sessions = format!("http://127.0.0.1:{}/session", driver.port);
        let wanted = json!({ "capabilities": { "alwaysMatch": { "goog:chromeOptions": { "args": arguments } } } });
        let id = post(&sessions, wanted).unwrap()["sessionId"].take();
        Self {
            session: format!("{sessions}/{}", id.as_str().unwrap()),
            _driver: driver,
        }
    }

    fn call(&self, path: &str, body: Value) -> Result<Value, String> {
        post(&format!("{}/{path}", self.session), body)
    }

    pub fn open(&self, url: &str) {
        self.call("url", json!({ "url": url })).unwrap();
    }

    /// Returns the value of an expression. If that is a promise, it is awaited.
    pub fn eval(&self, expression: &str) -> Value {
        self.call(
            "execute/sync",
            json!({ "script": format!("return {expression}"), "args": [] }),
        )
        .unwrap()
    }

    pub fn text(&self) -> String {
        self.eval("document.body.innerText")
            .as_str()
            .unwrap()
            .split_whitespace()
            .collect::<Vec<_>>()
            .join(" ")
    }

    #[track_caller]
    pub fn sees(&self, text: &str) {
        until(&format!("the page says `{text}`"), || {
            self.text().contains(text)
        });
    }

    /// Tries until the element is there, since the page is drawn again and again.
    #[track_caller]
    fn act(&self, xpath: &str, action: &str, body: Value) {
        until(&format!("{xpath} takes a {action}"), || {
            let found = self
                .call("element", json!({ "using": "xpath", "value": xpath }))
                .ok();
            let id = found
                .and_then(|found| Some(found.as_object()?.values().next()?.as_str()?.to_owned()));
            id.is_some_and(|id| {
                self.call(&format!("element/{id}/{action}"), body.clone())
                    .is_ok()
            })
        });
    }

    /// The first button, link or option with this text, within `scope`.
    #[track_caller]
    pub fn click(&self, scope: &str, text: &str) {
        self.act(
            &format!("//{scope}//*[self::button or self::a or self::option][. = '{text}']"),
            "click",
            json!({}),
        );
    }

    /// Types into a field, and presses Enter.
    #[track_caller]
    pub fn enter(&self, field: &str, text: &str) {
        let field = format!("//input[@name = '{field}' or @id = '{field}']");
        self.act(&field, "clear", json!({}));
        self.act(
            &field,
            "value",
            json!({ "text": format!("{text}\u{E007}") }),
        );
    }

    /// Clicks into a field.
    #[track_caller]
    pub fn focus(&self, field: &str) {
        self.act(&format!("//input[@name = '{field}']"), "click", json!({}));
    }

    /// Presses each key wherever the focus is, about three a second as a person would.
    pub fn type_slowly(&self, text: &str) {
        let press = |key: char| {
            [
                json!({ "type": "keyDown", "value": key }),
                json!({ "type": "keyUp", "value": key }),
                json!({ "type": "pause", "duration": 350 }),
            ]
        };
        let actions: Vec<_> = text.chars().flat_map(press).collect();
        self.call(
            "actions",
            json!({ "actions": [{ "type": "key", "id": "keyboard", "actions": actions }] }),
        )
        .unwrap();
    }

    /// Leaves the page in `target/tmp`, light and dark, for a person to look at.
    pub fn photograph(&self, name: &str) {
        let devtools = |command, parameters| {
            self.call(
                "goog/cdp/execute",
                json!({ "cmd": command, "params": parameters }),
            )
            .unwrap()
        };
        for scheme in ["dark", "light"] {
            devtools(
                "Emulation.setEmulatedMedia",
                json!({ "features": [{ "name": "prefers-color-scheme", "value": scheme }] }),
            );
            let image = BASE64_STANDARD.decode(
                devtools("Page.captureScreenshot", json!({}))["data"]
                    .as_str()
                    .unwrap(),
            );
            std::fs::write(
                format!("{}/{name}-{scheme}.png", env!("CARGO_TARGET_TMPDIR")),
                image.unwrap(),
            )
            .unwrap();
        }
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!(
                "-- the page: {:?}",
                self.call(
                    "execute/sync",
                    json!({ "script": "return document.body.innerText", "args": [] })
                )
            );
        }
        let _ = agent().delete(&self.session).call();
    }
}
