//! A BusyBox bundle, its configuration, and the runtime's commands on the container made from it.

use std::fs::{self, File};
use std::path::Path;
use std::sync::atomic::{AtomicU32, Ordering};

use serde::Serialize;
use serde_json::{Value, json};

use crate::harness::{Caller, Output, Run, World, eventually};

const APPLETS: &str = "cat chmod chown cut dd echo env false find grep head hostname id ionice ip \
                       kill ln ls mkdir mknod mount nproc pwd readlink rm sh sleep stat stty sync \
                       test touch tr true tty umount uname wc";

/// Outlasts any test, and still ends by itself if the suite is killed.
pub const IDLE: &str = "exec sleep 300";

/// Dropping it deletes the container.
pub struct Container<'w> {
    world: &'w World,
    /// Unique on this machine, since it also names cgroups.
    pub id: String,
    pub bundle: String,
    pub rootfs: String,
    /// The value of `--root`, which the containers of one test share.
    pub root: String,
    /// Written to the bundle by each command that reads it.
    pub config: Value,
    /// Flags to put before every verb.
    pub globals: Vec<&'static str>,
    mounting: Option<String>,
}

impl<'w> Container<'w> {
    /// An idle container with no capability. An ordinary user's is rootless.
    pub fn new(world: &'w World) -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let id = format!("oci-{}-{:04}", std::process::id(), COUNT.fetch_add(1, Ordering::Relaxed));
        let bundle = world.mkdir(&id);
        let rootfs = format!("{bundle}/rootfs");
        let bin = world.mkdir(&format!("{rootfs}/bin"));
        // By a child: were it open for writing here, a concurrent fork could make it ETXTBSY.
        world
            .unconfined()
            .sh(r#"exec cp "$(command -v busybox)" "$0""#)
            .command(&[&bin])
            .succeeds();
        for applet in APPLETS.split_whitespace() {
            world.symlink(&format!("{bin}/{applet}"), "busybox");
        }

        let (root, config) = (world.outside("state"), base_config());
        let mut container =
            Self { world, id, bundle, rootfs, root, config, globals: Vec::new(), mounting: None };
        if world.caller == Caller::Root {
            container.set("linux.cgroupsPath", container.id.clone());
        } else {
            let (uid, gid) = world.caller.ids();
            container.map_ids(&[[0, uid, 1]], &[[0, gid, 1]]);
        }
        container.script(IDLE);
        container
    }

    /// A container that is already running, and idle.
    #[track_caller]
    pub fn running(world: &'w World) -> Self {
        let container = Self::new(world);
        container.launch();
        container
    }

    fn field(&mut self, path: &str) -> &mut Value {
        path.split('.').fold(&mut self.config, |object, key| &mut object[key])
    }

    /// Sets the field at a dotted path.
    pub fn set(&mut self, path: &str, value: impl Serialize) -> &mut Self {
        *self.field(path) = json!(value);
        self
    }

    /// Removes the field at a dotted path.
    pub fn unset(&mut self, path: &str) -> &mut Self {
        let (object, key) = match path.rsplit_once('.') {
            Some((parent, key)) => (self.field(parent), key),
            None => (&mut self.config, path),
        };
        object.as_object_mut().unwrap().remove(key);
        self
    }

    /// Appends to the list at a dotted path.
    pub fn add(&mut self, path: &str, value: impl Serialize) -> &mut Self {
        match self.field(path) {
            Value::Array(list) => list.push(json!(value)),
            absent => *absent = json!([value]),
        }
        self
    }

    /// The process is a shell script that stops at its first failure.
    pub fn script(&mut self, script: &str) -> &mut Self {
        self.set("process.args", ["sh", "-ec", script])
    }

    pub fn bind(&mut self, source: &str, destination: &str, options: &[&str]) -> &mut Self {
        let mount = json!({
            "destination": destination, "type": "bind", "source": source, "options": options,
        });
        self.add("mounts", mount)
    }

    /// Mounts a new filesystem.
    pub fn mount(&mut self, kind: &str, destination: &str, options: &[&str]) -> &mut Self {
        self.add("mounts", filesystem(kind, destination, options))
    }

    /// Leaves out whatever would be mounted at or beneath `destination`.
    pub fn without_mount(&mut self, destination: &str) -> &mut Self {
        let at = |mount: &Value| Path::new(mount["destination"].as_str().unwrap()).to_owned();
        self.field("mounts").as_array_mut().unwrap().retain(|m| !at(m).starts_with(destination));
        self
    }

    /// Stays in the caller's namespace of this kind.
    pub fn share(&mut self, kind: &str) -> &mut Self {
        self.field("linux.namespaces").as_array_mut().unwrap().retain(|ns| ns["type"] != kind);
        self
    }

    pub fn unshare(&mut self, kind: &str) -> &mut Self {
        self.share(kind).add("linux.namespaces", json!({"type": kind}))
    }

    pub fn join(&mut self, kind: &str, path: &str) -> &mut Self {
        self.share(kind).add("linux.namespaces", json!({"type": kind, "path": path}))
    }

    /// Asks for a user namespace.
    pub fn map_ids(&mut self, uids: &[[u32; 3]], gids: &[[u32; 3]]) -> &mut Self {
        self.unshare("user").set("linux.uidMappings", id_map(uids));
        self.set("linux.gidMappings", id_map(gids))
    }

    pub fn grant(&mut self, capabilities: &[&str]) -> &mut Self {
        let sets = ["bounding", "effective", "permitted"].map(|set| (set, capabilities));
        self.set("process.capabilities", Value::from_iter(sets))
    }

    /// Adds the probe as `/bin/probe`, with the host's libraries.
    pub fn with_probe(&mut self) -> &mut Self {
        let world = self.world;
        for libraries in ["/lib", "/lib64"].into_iter().filter(|path| world.exists(path)) {
            self.bind(libraries, libraries, &["rbind"]);
        }
        let wrapper = self.write("bin/probe", "");
        world.script(&wrapper, r#"exec /blackbox probe "$@""#);
        self.bind(&world.probe, "/blackbox", &["bind"])
    }

    /// Each command runs in a throwaway mount namespace, which root first prepares with `script`.
    pub fn after_mounting(&mut self, script: &str) -> &mut Self {
        self.mounting = Some(script.into());
        self
    }

    /// The runtime sees these files in the host's `/etc`.
    pub fn with_host_files(&mut self, files: &[(&str, &str)]) -> &mut Self {
        let layer = format!("{}/etc", self.bundle);
        for (name, content) in files {
            let path = Path::new(&layer).join(name);
            // As root, whose files these would be.
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, content).unwrap();
        }
        self.after_mounting(&format!("mount -t overlay -o lowerdir={layer}:/etc overlay /etc"))
    }

    /// The host's path of a file in the root filesystem.
    pub fn path(&self, path: &str) -> String {
        format!("{}/{path}", self.rootfs)
    }

    /// Makes a file in the root filesystem.
    pub fn write(&self, path: &str, content: &str) -> String {
        self.world.write(&self.path(path), content)
    }

    pub fn save(&self) {
        self.world.write(&format!("{}/config.json", self.bundle), self.config.to_string());
    }

    /// The runtime with `words`, started by the caller outside the bundle.
    pub fn runtime(&self, words: &[&str]) -> Run<'w> {
        let mut run = self.world.unconfined();
        if let Some(script) = &self.mounting {
            run = run.after_mounting(script);
        }
        run.command(&[&self.world.oci, "--root", &self.root]).command(&self.globals).command(words)
    }

    /// The runtime with `words`, and then the id.
    pub fn verb(&self, words: &[&str]) -> Run<'w> {
        self.runtime(words).command(&[&self.id])
    }

    /// `create` or `run`, on the configuration as it is now.
    pub fn make(&self, verb: &str, flags: &[&str]) -> Run<'w> {
        self.save();
        self.verb(&[&[verb, "--bundle", &self.bundle], flags].concat())
    }

    pub fn run(&self) -> Run<'w> {
        self.make("run", &[])
    }

    /// Runs `script` as the container, in the foreground.
    pub fn sh(&mut self, script: &str) -> Run<'w> {
        self.script(script).run()
    }

    /// Runs `script` in the running container, in the foreground.
    pub fn exec(&self, flags: &[&str], script: &str) -> Run<'w> {
        self.verb(&[&["exec"], flags].concat()).sh(script)
    }

    /// Runs a command whose streams outlive it. Later output goes to [`Self::printed`].
    #[track_caller]
    pub fn detached(&self, run: Run<'_>) -> Output {
        let [stdout, stderr] = ["stdout", "stderr"].map(|name| format!("{}/{name}", self.bundle));
        let open = |path| File::options().append(true).open(self.world.write(path, "")).unwrap();
        let mut output = run.stdout(open(&stdout)).stderr(open(&stderr)).run();
        (output.stdout, output.stderr) = (self.world.read(&stdout), self.world.read(&stderr));
        output
    }

    pub fn printed(&self) -> String {
        self.world.read(&format!("{}/stdout", self.bundle))
    }

    #[track_caller]
    pub fn wait_for_output(&self, text: &str) {
        eventually(&format!("the container prints {text:?}"), || self.printed().contains(text));
    }

    #[track_caller]
    pub fn create(&self, flags: &[&str]) -> Output {
        self.detached(self.make("create", flags))
    }

    /// Creates and starts.
    #[track_caller]
    pub fn launch(&self) {
        self.create(&[]).exited(0);
        self.verb(&["start"]).succeeds();
    }

    #[track_caller]
    pub fn state(&self) -> Value {
        self.verb(&["state"]).json()
    }

    #[track_caller]
    pub fn status(&self) -> String {
        self.state()["status"].as_str().unwrap().into()
    }

    #[track_caller]
    pub fn pid(&self) -> u64 {
        self.state()["pid"].as_u64().unwrap()
    }

    #[track_caller]
    pub fn wait_until_stopped(&self) {
        eventually("the container stops", || self.status() == "stopped");
    }

    /// Kills the container's process, and waits for its end.
    #[track_caller]
    pub fn stop(&self) {
        self.verb(&["kill"]).command(&["KILL"]).succeeds();
        self.wait_until_stopped();
    }

    /// Deletes by force, and requires that nothing is left.
    #[track_caller]
    pub fn destroy(&self) {
        self.verb(&["delete", "--force"]).succeeds();
        self.assert_gone();
    }

    /// Requires that `create` fails with all of `words`, and leaves nothing.
    #[track_caller]
    pub fn gets_refused(&self, words: &[&str]) {
        self.create(&[]).complained(words);
        self.assert_gone();
    }
}

impl Drop for Container<'_> {
    fn drop(&mut self) {
        if self.world.exists(&format!("{}/{}", self.root, self.id)) {
            self.verb(&["delete", "--force"]).run_unchecked();
        }
    }
}

impl Output {
    /// Requires the runtime's status for an error, and all of `words` on stderr.
    #[track_caller]
    pub fn complained(self, words: &[&str]) {
        self.exited(1).said(words);
    }

    /// Requires all of `words` on stderr.
    #[track_caller]
    pub fn said(self, words: &[&str]) {
        for word in words {
            assert!(self.stderr.contains(word), "the message lacks `{word}`: {self}");
        }
    }
}

/// Each range is the first id inside, the first outside, and a length.
pub fn id_map(ranges: &[[u32; 3]]) -> Value {
    let range = |&[inside, outside, size]: &[u32; 3]| json!({"containerID": inside, "hostID": outside, "size": size});
    ranges.iter().map(range).collect()
}

/// The words of `text`, with single spaces between them.
pub fn squeezed(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

fn filesystem(kind: &str, destination: &str, options: &[&str]) -> Value {
    json!({"destination": destination, "type": kind, "source": kind, "options": options})
}

fn base_config() -> Value {
    let namespaces = ["pid", "ipc", "uts", "mount", "network"].map(|kind| json!({"type": kind}));
    json!({
        "ociVersion": "1.3.0",
        "root": {"path": "rootfs"},
        "process": {
            "cwd": "/",
            "env": ["PATH=/bin"],
            "user": {"uid": 0, "gid": 0},
            "capabilities": {},
        },
        "mounts": [
            filesystem("proc", "/proc", &[]),
            filesystem("tmpfs", "/dev", &["nosuid", "mode=755"]),
            filesystem("devpts", "/dev/pts", &["newinstance", "ptmxmode=0666", "mode=0620"]),
        ],
        "linux": {"namespaces": namespaces},
    })
}
