//! Pages in headless Chromium, with no network.

use std::fs;
use std::process::Command;

use serde_json::Value;

use crate::Shell;

/// Runs before the page's own scripts.
const WATCH: &str = r#"<script>
const troubles = [];
addEventListener("error", (event) => troubles.push(event.message));
addEventListener("securitypolicyviolation", (event) => troubles.push(`it loads ${event.blockedURI}`));
</script>"#;

/// Runs `probe`, and leaves nothing in the document but JSON that needs no HTML escapes.
const REPORT: &str = r#"
addEventListener("load", () => setTimeout(() => {
  let result = null;
  try { result = probe(); } catch (error) { troubles.push(`${error}`); }
  const escape = (letter) => `\\u${letter.charCodeAt(0).toString(16).padStart(4, "0")}`;
  document.body.textContent = JSON.stringify({ result, troubles }).replace(/[<>&\xa0]/g, escape);
}));"#;

impl Shell {
    /// Opens a page, and gives what the body of a JavaScript function returns there. The page must
    /// throw no error and ask for nothing outside itself.
    #[track_caller]
    pub fn browse(&self, page: &str, probe: &str) -> Value {
        let page = fs::read_to_string(self.path(page)).unwrap();
        let page = page.replacen("<head>", &format!("<head>{WATCH}"), 1);
        let probed = format!("\u{feff}{page}<script>function probe() {{{probe}}}{REPORT}</script>");
        self.write("probed.html", &probed);

        let mut chromium = Command::new("chromium");
        // As root it starts only without its sandbox.
        chromium.args(nix::unistd::geteuid().is_root().then_some("--no-sandbox"));
        let output = chromium
            .args([
                "--headless",
                "--disable-gpu",
                "--no-first-run",
                "--disable-background-networking",
                "--disable-component-update",
                "--disable-sync",
                "--disable-quic",
                "--host-resolver-rules=MAP * ~NOTFOUND",
                "--window-size=1400,1000",
                "--virtual-time-budget=5000",
                "--user-data-dir=profile",
                "--dump-dom",
            ])
            .arg(format!("file://{}", self.path("probed.html").display()))
            .current_dir(&self.folder)
            .output()
            .expect("chromium is on the path");
        let [dom, log] = [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
        let body = dom
            .split_once("<body>")
            .and_then(|(_, rest)| rest.split_once("</body>"));
        let report = body.and_then(|(body, _)| serde_json::from_str::<Value>(body).ok());
        let mut report = report.unwrap_or_else(|| panic!("the probe did not run\n{log}"));
        assert_eq!(report["troubles"], Value::Array(Vec::new()));
        report["result"].take()
    }
}
