//! The network suite: the gateway's speed beside a plain relay's, and its memory under load.

use std::io::{BufRead as _, BufReader};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::{Child, Stdio};
use std::time::Duration;
use std::{env, fs, thread};

use anyhow::{Context as _, Result, bail, ensure};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::account::{Account, Role};
use super::timing::{Quartiles, order};
use super::{traffic, verdict};

/// A name, and the client's word for it.
const PROTOCOLS: [(&str, &str); 2] = [("raw TCP", "raw"), ("plain HTTP", "http")];

const DOWNLOAD_MIB: u32 = 512;
const ROUNDS: usize = 9;
const LEAST_SHARE_OF_RELAY: f64 = 0.7;

const CONNECTIONS: usize = 1000;
const BYTES_EACH: usize = 256 << 10;
const MEMORY_BOUND_MIB: f64 = 64.0;

/// The start of a command line that runs the client, and where that client connects.
struct Route {
    name: &'static str,
    client: String,
    target: String,
}

/// Ends with this value, also on an error.
struct Process(Child);

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub fn run(agentbox: &Path) -> Result<()> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
    let account = Account::create(Role::Ordinary, agentbox)?.context("no ordinary user")?;
    let program = account.install(&env::current_exe()?, "client")?.display().to_string();
    let client = format!("{program} bench-client");
    let port = traffic::serve()?;
    let (_relay, relay_port) = start_relay(&account, port)?;

    // With every core, as the other clients have.
    let sandbox = format!(
        "agentbox exec --cpus {} --ro {program} --add-host bench.test:127.0.0.1 \
         --allow bench.test:{port} -- {client}",
        thread::available_parallelism()?
    );
    let routes = [
        Route { name: "direct", client: client.clone(), target: format!("127.0.0.1:{port}") },
        Route { name: "socat", client, target: format!("127.0.0.1:{relay_port}") },
        Route { name: "agentbox", client: sandbox, target: format!("bench.test:{port}") },
    ];
    for protocol in PROTOCOLS {
        compare_downloads(&account, &routes, protocol)?;
    }
    println!("\n{CONNECTIONS} connections at once, {} KiB on each", BYTES_EACH >> 10);
    PROTOCOLS.into_iter().try_for_each(|protocol| load(&account, &routes[2], protocol))
}

fn start_relay(account: &Account, server: u16) -> Result<(Process, u16)> {
    let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
    let line =
        format!("socat -b131072 TCP-LISTEN:{port},bind=127.0.0.1,fork TCP:127.0.0.1:{server}");
    let relay = Process(account.command(&line).spawn().context("cannot start socat")?);
    for _ in 0..500 {
        if TcpStream::connect(("127.0.0.1", port)).is_ok() {
            return Ok((relay, port));
        }
        thread::sleep(Duration::from_millis(10));
    }
    bail!("socat does not listen on port {port}")
}

fn compare_downloads(account: &Account, routes: &[Route; 3], protocol: (&str, &str)) -> Result<()> {
    let (name, word) = protocol;
    let mut speeds: [Vec<f64>; 3] = Default::default();
    for index in (0..ROUNDS).flat_map(|round| order(round, routes.len())) {
        let bytes = usize::try_from(DOWNLOAD_MIB << 20)?;
        let (seconds, ()) = transfer(account, &routes[index], word, (1, bytes), |_| Ok(()))?;
        speeds[index].push(f64::from(DOWNLOAD_MIB) / seconds);
    }
    let speeds = speeds.map(Quartiles::of);
    let [_, relay, gateway] = speeds.each_ref().map(|speed| speed.median);

    println!("\nDownload of {DOWNLOAD_MIB} MiB over {name}, in MiB/s ({ROUNDS} rounds)");
    println!("  {:<24}{:>8}{:>18}{:>15}", "", "median", "quartiles", "x socat");
    for (Route { name, .. }, Quartiles { lower, median, upper }) in routes.iter().zip(speeds) {
        let spread = format!("{lower:.0} to {upper:.0}");
        println!("  {name:<24}{median:>8.0}{spread:>18}{:>15.2}", median / relay);
    }
    let share = gateway / relay;
    let verdict = verdict(share >= LEAST_SHARE_OF_RELAY);
    println!(
        "  target: agentbox at least {LEAST_SHARE_OF_RELAY:.2} x socat: {verdict} ({share:.2})"
    );
    Ok(())
}

fn load(account: &Account, route: &Route, (name, word): (&str, &str)) -> Result<()> {
    let (seconds, peak) = transfer(account, route, word, (CONNECTIONS, BYTES_EACH), peak_mib)?;
    println!("  {name}: all complete in {seconds:.2} s");
    let verdict = verdict(peak < MEMORY_BOUND_MIB);
    println!(
        "  target: supervisor and gateway under {MEMORY_BOUND_MIB} MiB: {verdict} ({peak:.1})"
    );
    Ok(())
}

/// Returns the client's own time, which leaves out start-up, and what `inspect` makes of its
/// process id while every connection is still open.
fn transfer<T>(
    account: &Account,
    Route { client, target, .. }: &Route,
    protocol: &str,
    (connections, bytes): (usize, usize),
    inspect: impl FnOnce(u32) -> Result<T>,
) -> Result<(f64, T)> {
    let line = format!("{client} {protocol} {target} {connections} {bytes}");
    let mut command = account.command(&line);
    let mut process = Process(command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?);
    let mut printed = String::new();
    BufReader::new(process.0.stdout.as_mut().context("no stdout")?).read_line(&mut printed)?;
    let seconds = printed.trim().parse().ok().with_context(|| format!("`{line}` failed"))?;
    let finding = inspect(process.0.id())?;
    let status = process.0.wait()?;
    ensure!(status.success(), "`{line}` failed ({status})");
    Ok((seconds, finding))
}

/// The sum of the two processes' peak resident sets, which counts the pages they share twice.
fn peak_mib(supervisor: u32) -> Result<f64> {
    let read = |pid: &str, name: &str| fs::read_to_string(format!("/proc/{pid}/{name}"));
    let peak = |pid: &str| -> Result<f64> {
        let status = read(pid, "status")?;
        let field = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"));
        Ok(field.context("no VmHWM")?.trim().parse::<f64>()? / 1024.0)
    };
    let supervisor = supervisor.to_string();
    let children = read(&supervisor, &format!("task/{supervisor}/children"))?;
    let is_gateway = |pid: &&str| read(pid, "comm").is_ok_and(|name| name == "agentbox-net\n");
    let gateway = children.split_whitespace().find(is_gateway).context("no gateway is running")?;
    Ok(peak(&supervisor)? + peak(gateway)?)
}
