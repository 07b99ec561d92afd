//! The dashboard, in headless Chromium.

use crate::flows::{flow_is, step, touch, trace};
use crate::support::*;

#[test]
#[ignore = "needs Chromium: run scripts/test"]
fn an_operator_sees_a_relay_live_and_mends_it() {
    const MARKUP: &str = "<img src=x onerror=window.hacked=1>";
    let (world, browser) = (World::new(Kind::Sqlite), Browser::start());
    world.job_is("recipient = 'phone'");
    world.source_is("urgent = 'id < 0'");
    world.gateway.answer(|request| match request.id() {
        7 => Answer::status(400).body(&format!("{MARKUP} 01000000007 수신 거부")),
        _ => Answer::ok(),
    });
    let (mut daemon, url) = world.listen();
    browser.open(&url);
    browser.sees("Sent, last minute 0");
    browser.sees(&format!("(pid {}) serves this page master", daemon.pid()));
    world.source.run(&format!(
        "INSERT INTO send_request VALUES (7, '01000000007', '주문이 접수되었습니다 {MARKUP}')"
    ));
    world.insert(11..=50);
    browser.sees("Sent, last minute 40 Failed, last minute 1");
    assert_eq!(browser.eval("[...document.querySelectorAll('.plot rect.bad')].filter((bar) => bar.height.baseVal.value).length"), 1);

    browser.click("main", "Pause");
    daemon.await_log("paused");
    world.insert(51..=55);
    browser.sees("Backlog 5");
    browser.sees("pause the dashboard in force");
    browser.photograph("overview");
    browser.click("main", "Resume");
    world.await_drained();

    browser.click("nav", "Messages");
    browser.enter("to", "010-0000-0007");
    until("one is found", || {
        browser.eval("document.querySelectorAll('#messages-page tbody tr').length") == 1
    });
    assert_has(
        &browser.text(),
        &[MARKUP, "010****0007 수신 거부", "주문이 접수되었습니다"],
    );
    assert!(!browser.text().contains("01000000007"));
    assert_eq!(
        browser.eval("window.hacked ?? document.querySelectorAll('main img').length"),
        0
    );
    browser.photograph("messages");
    world.gateway.answer_all(Answer::ok());
    browser.click("main", "Replay");
    browser.sees("Send 1 REJECTED message");
    browser.click("dialog", "Replay");
    browser.sees("sent a replay");
    assert_eq!(world.gateway.taken()[&7].len(), 1);

    let elsewhere = format!(
        "performance.getEntriesByType('resource').filter(({{ name }}) => !name.startsWith('{url}/')).length"
    );
    assert_eq!(browser.eval(&elsewhere), 0);
    daemon.stop();
    browser.sees("not live");
}

#[test]
#[ignore = "needs Chromium: run scripts/test"]
fn behind_a_token_a_failed_job_shows_its_steps_and_restarts() {
    let (world, browser) = (World::new(Kind::Sqlite), Browser::start());
    flow_is(
        &world,
        &[
            step("export", "sleep 0.2", ""),
            step("upload", "echo 연결 실패 010-1234-5678; [ -e go ]", ""),
        ],
    );
    world.run("run-job flow", 1);
    world.set("server", "token = 'open-sesame'");
    let (_daemon, url) = world.listen();
    browser.open(&url);
    browser.enter("token", "wrong");
    browser.sees("That is not the token");
    browser.enter("token", "open-sesame");
    browser.click("main", "Execution 1 failed");
    browser.sees("upload.output: 연결 실패 010****5678");
    browser.sees("`sh` ended with exit status: 1");
    let starts = browser
        .eval("[...document.querySelectorAll('.timeline rect')].map((bar) => bar.x.baseVal.value)");
    assert!(
        starts[0].as_f64().unwrap() < starts[1].as_f64().unwrap(),
        "{starts}"
    );
    browser.photograph("execution");
    touch(&world, "go");
    browser.click("main", "Restart");
    browser.click("dialog", "Restart");
    browser.click("select", "COMPLETED");
    browser.sees("2 flow run.id=1 completed");
    assert_eq!(trace(&world), "export upload upload");
}

#[test]
#[ignore = "needs Chromium: run scripts/test"]
fn another_site_can_neither_read_nor_act() {
    let (world, browser, site) = (
        World::new(Kind::Sqlite),
        Browser::start(),
        Gateway::start(None),
    );
    let (_daemon, url) = world.listen();
    site.answer_all(
        Answer::ok()
            .header("content-type", "text/html")
            .body("<p>another site"),
    );
    let pause = r#"method: 'POST', body: '{"job":"pitch","action":"pause","except_urgent":false}'"#;
    let json = "headers: { 'content-type': 'application/json' }";
    let status = |call: &str| {
        browser.eval(&format!(
            "fetch({call}).then((reply) => reply.status, () => 0)"
        ))
    };
    for origin in [site.url(), site.url().replace("127.0.0.1", "site.test")] {
        browser.open(&origin);
        assert_eq!(status(&format!("'{url}/api/executions'")), 0);
        assert_eq!(
            status(&format!("'{url}/api/orders', {{ {pause}, {json} }}")),
            0
        );
        status(&format!(
            "'{url}/api/orders', {{ {pause}, mode: 'no-cors' }}"
        ));
    }
    // A site that points its own name at this machine is of the same origin.
    browser.open(&format!(
        "{}/healthz",
        url.replace("127.0.0.1", "site.test")
    ));
    assert_eq!(
        [
            status("'/api/executions'"),
            status(&format!("'/api/orders', {{ {pause}, {json} }}"))
        ],
        [403, 403]
    );
    assert_eq!(world.repository.count("pitcher_audit"), 0);
    browser.open(&url);
    assert_eq!(
        status(&format!("'/api/orders', {{ {pause}, {json} }}")),
        200
    );
}

#[test]
#[ignore = "needs Chromium: run scripts/test"]
fn a_search_can_be_typed_while_the_page_refreshes() {
    let (world, browser) = (World::new(Kind::Sqlite), Browser::start());
    world.job_is("recipient = 'phone'");
    world.insert(1..=3);
    let (_daemon, url) = world.listen();
    world.await_drained();
    browser.open(&format!("{url}/#messages"));
    let await_refresh = || {
        let count = "performance.getEntriesByType('resource').filter(({ name }) => name.includes('/overview?')).length";
        let before = browser.eval(count);
        until("the page has refreshed", || browser.eval(count) != before);
    };
    browser.click("select", "SENT");
    browser.focus("to");
    for part in ["010-", "0000-", "0002"] {
        browser.type_slowly(part);
        await_refresh();
    }
    let form = "[document.activeElement.value, document.querySelector('[name=status]').value]";
    assert_eq!(
        browser.eval(form),
        serde_json::json!(["010-0000-0002", "SENT"])
    );
    browser.type_slowly("\u{E007}");
    until("one is found", || {
        browser.eval("document.querySelectorAll('#messages-page tbody tr').length") == 1
    });
    browser.sees("010****0002");
}

#[test]
#[ignore = "needs Chromium: run scripts/test"]
fn a_form_is_patched_in_place_whatever_its_controls_are_named() {
    let (world, browser) = (World::new(Kind::Sqlite), Browser::start());
    let (_daemon, url) = world.listen();
    browser.open(&url);
    // It gives a form a control named after each property in turn, and lists the names that break
    // the patch.
    let broken = browser.eval(
        "import(new URL('dom.js', document.querySelector('script[src]').src)).then(({ h, patch }) => {
           const names = [];
           for (const name in document.createElement('form')) names.push(name);
           const works = (name) => {
             let submitted = '';
             const page = (text, attributes, ...more) => h('div', {},
               h('form', { id: 'f', ...attributes, onsubmit: () => (submitted = text) }, h('input', { name }), text, ...more));
             const old = page('a', { lang: 'en' }, h('i'), h('b'));
             const input = old.querySelector('input');
             for (const wanted of [page('b', { title: 't' }, h('u')), page('c', {}, h('u'), h('b'))]) {
               const html = wanted.innerHTML;
               patch(old, wanted);
               if (old.innerHTML !== html) return false;
             }
             EventTarget.prototype.dispatchEvent.call(old.firstChild, new Event('submit'));
             return old.querySelector('input') === input && submitted === 'c';
           };
           return [names.length > 100, names.filter((name) => { try { return !works(name); } catch { return true; } })];
         })",
    );
    assert_eq!(broken, serde_json::json!([true, []]));
}
