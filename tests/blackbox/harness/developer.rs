//! What a developer's machine has: a git identity, repositories and secrets.

use super::run::Run;
use super::world::{CANARY, World};

/// The caller's git identity.
pub const AUTHOR: &str = "Ada Example <ada@example.org>";

const SECRET_FILES: [&str; 5] =
    [".ssh/id_ed25519", ".aws/credentials", ".cargo/credentials.toml", ".npmrc", ".netrc"];
const SECRET_VARIABLES: [&str; 4] =
    ["GITHUB_TOKEN", "AWS_SECRET_ACCESS_KEY", "CARGO_REGISTRY_TOKEN", "NPM_TOKEN"];

impl World {
    /// `agentbox exec --policy dev`.
    pub fn dev(&self) -> Run<'_> {
        self.exec(&["--policy", "dev"])
    }

    /// Runs a script on the host, in the workspace, and returns its stdout.
    #[track_caller]
    pub fn on_host(&self, script: &str) -> String {
        self.unconfined().sh(script).succeeds()
    }

    /// Makes `directory` a repository with one commit, of `README` and `src/main.c`, by [`AUTHOR`].
    pub fn repository(&self, directory: &str) -> String {
        let identity = "[user]\nname = Ada Example\nemail = ada@example.org\n";
        self.write(&self.in_home(".gitconfig"), identity);
        self.write(&format!("{directory}/README"), "Read me\n");
        self.write(&format!("{directory}/src/main.c"), "int main(void) { return 0; }\n");
        let commit = "git init -qb main; git add .; git commit -qm First";
        self.unconfined().cwd(directory).sh(commit).succeeds();
        self.path(directory)
    }

    /// Puts [`CANARY`] in the usual secret files, as a comment so that their owners can parse them.
    pub fn plant_secrets(&self) {
        for file in SECRET_FILES {
            self.write(&self.in_home(file), format!("# {CANARY}\n"));
        }
    }
}

impl Run<'_> {
    /// Gives agentbox the usual token variables, which hold [`CANARY`].
    pub fn with_tokens(self) -> Self {
        SECRET_VARIABLES.iter().fold(self, |run, name| run.env(name, CANARY))
    }

    /// The variables, and the files under the home directory, in which a command finds [`CANARY`].
    #[track_caller]
    pub fn canaries_in_reach(self) -> Vec<String> {
        let search = format!("env | grep {CANARY} || true; grep -rsIl {CANARY} ~ || true");
        self.sh(&search).succeeds().lines().map(String::from).collect()
    }
}
