//! The commands that network tests run: curl, and `fixtures/network/client.js`.

use crate::harness::{Report, Run};

/// curl's status for a request that got no HTTP reply.
pub const NO_REPLY: u16 = 0;

impl Run<'_> {
    pub fn curl(self, args: &[&str]) -> Self {
        self.command(&["curl", "--silent", "--show-error", "--globoff"]).command(args)
    }

    pub fn client(self, args: &[&str]) -> Self {
        self.command(&["node", "client.js"]).command(args)
    }

    /// Follows the steps of the client's `talk`, and returns what came back.
    #[track_caller]
    pub fn talk(self, target: &str, steps: &[&str]) -> String {
        self.client(&["talk", target]).command(steps).succeeds()
    }

    /// Sends a line to an echo server, and returns what came back.
    #[track_caller]
    pub fn ping(self, target: &str) -> String {
        self.talk(target, &["send:ping\n", "end"])
    }

    /// Requires a status of each request in turn, which is a URL or `METHOD URL`. Certificates are
    /// not checked, so it does not matter who terminates TLS.
    #[track_caller]
    pub fn gets(self, expected: &[(&str, u16)]) -> Report {
        let mut run = self.command(&["curl"]);
        for (index, (request, _)) in expected.iter().enumerate() {
            if index > 0 {
                run = run.command(&["--next"]);
            }
            let (method, url) = request.split_once(' ').unwrap_or(("GET", request));
            let method = if method == "HEAD" { "--head".into() } else { format!("-X{method}") };
            run = run.command(&["-sSgk", "--path-as-is", "-o/dev/null", "-w%{http_code} "]);
            run = run.command(&[&method, url]);
        }
        let report = run.report();
        let statuses = report.stdout().split_whitespace().map(|status| status.parse().unwrap());
        let got: Vec<_> = expected.iter().map(|(request, _)| *request).zip(statuses).collect();
        assert_eq!(got, expected, "{report}");
        report
    }
}
