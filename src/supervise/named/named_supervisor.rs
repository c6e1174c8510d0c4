//! The supervisor of a named sandbox: keeps its lifetime, and the time and result of each call.

use std::{
    collections::BTreeMap,
    fs, io,
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::net::UnixListener,
    },
    time::Instant,
};

use agentbox_core::{
    error::{Error, Result, Step},
    init::{End, Order, Recipient, Stdio},
    plan::{Label, Updates, reference::Digest},
    report::{Denial, Outcome, Report},
    sys::channel::Channel,
};
use agentbox_host::{
    Host,
    stdio::signals::{Received, Signals},
};
use agentbox_policy::{CallOptions, Layers, update::Update};
use libc::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use rustix::{event::PollFlags, process::Resource};

use super::{
    FromNamedSupervisor, Listed, Owner, PATIENCE, ToNamedSupervisor, registry::Claim,
    snapshots::Environment, updater::Updater,
};
use crate::{
    supervise::{
        instance::{self, Instance},
        outcome::Cause,
        time_limit::{Measure, TimeLimit},
        wait,
    },
    tier::{Call, CallId, Event, Prefork},
};

/// Each takes a few descriptors here, and a process inside.
const MAX_CALLS: usize = 200;

/// The most descriptors that a call takes here, and those that are kept for the sandbox's own care.
const DESCRIPTORS_OF_CALL: u64 = 8;
const SPARE_DESCRIPTORS: u64 = 32;

#[derive(Clone, Copy)]
enum Source {
    Signals,
    Lifeline,
    ListenSocket,
    Client(u64),
    Instance(instance::Source),
}

struct Client {
    channel: Channel,
    /// Until the end of its stream.
    is_heard: bool,
    call: Option<CallId>,
    /// While its call has no result.
    time_limit: Option<TimeLimit>,
    /// Whether a signal has asked its call to end, which then leaves nothing in the background.
    is_interrupted: bool,
    hold: Option<Hold>,
}

/// A client's wish that no call should start, while it makes a snapshot.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Hold {
    Asked,
    Granted,
}

/// What lasts from one start of a sandbox to the next, when it is rolled back.
pub(super) struct Life {
    pub claim: Claim,
    pub began: Instant,
    /// Once it has been ready. Calls wait there while it starts again.
    pub listen_socket: Option<UnixListener>,
}

pub(super) struct Rollback {
    pub image: Digest,
    pub asker: Channel,
    /// With the updates so far.
    pub layers: Box<Layers>,
}

impl Client {
    /// A client that has gone, or stalls, shows as the end of its stream.
    fn tell<'a>(
        &self,
        message: &FromNamedSupervisor,
        fds: impl IntoIterator<Item = BorrowedFd<'a>>,
    ) {
        if self.channel.send_with(message, &Vec::from_iter(fds)).is_err() {
            self.channel.hang_up();
        }
    }
}

struct NamedSupervisor<'a> {
    instance: Instance<'a>,
    signals: Signals,
    lifeline: Option<BorrowedFd<'a>>,
    listen_socket: Option<UnixListener>,
    clients: BTreeMap<u64, Client>,
    visits: u64,
    /// Whether the next result is to say that the background was killed for want of disk space.
    has_cleared_background: bool,
    updater: Updater<'a>,
    rollback: Option<Rollback>,
    /// Dropped last, so that the name is not free before the sandbox is gone.
    claim: Claim,
}

/// Starts a sandbox whose root is attached, and supervises it to its end or to a rollback.
pub(super) fn supervise(
    name: &Label,
    Life { claim, began, listen_socket: mut earlier_socket }: Life,
    layers: &Layers,
    host: &Host,
    owner: &dyn Owner,
) -> Result<Option<(Rollback, UnixListener)>> {
    let mut plan = agentbox_policy::plan_to_run(layers.clone(), Vec::new(), host)?;
    let mut warnings = std::mem::take(&mut plan.warnings);
    let lifetime = plan.lifetime.ok_or_else(|| Error::setup("the plan has no lifetime"))?;
    let time_limit =
        TimeLimit::since(began, plan.tier, lifetime, plan.limits.stop_timeout, Cause::Outlived);
    let signals = Signals::take_over().step("take over signals")?;
    let instance = Instance::launch(
        Prefork::default(),
        &mut plan,
        no_stdio().step("create a pipe")?,
        time_limit,
    )?;
    // Only once the sandbox is forked, which keeps the caller's limit.
    agentbox_host::system::raise_descriptor_limit();
    let (lifeline, clients) = (owner.lifeline(), BTreeMap::new());
    let updater = Updater::new(layers, host, &instance.plan.network);
    let mut named_supervisor = NamedSupervisor {
        instance,
        signals,
        lifeline,
        listen_socket: None,
        clients,
        visits: 0,
        has_cleared_background: false,
        updater,
        rollback: None,
        claim,
    };

    while !named_supervisor.instance.is_gone {
        named_supervisor.turn().or_else(|error| named_supervisor.instance.fail(error))?;
        if named_supervisor.instance.time_limit.has_started
            && named_supervisor.listen_socket.is_none()
        {
            let (plan, claim) = (named_supervisor.instance.plan, &mut named_supervisor.claim);
            let listed = Listed::new(name, plan, lifetime, began.elapsed());
            let socket = earlier_socket.take().map_or_else(|| claim.listen(), Ok)?;
            named_supervisor.listen_socket = Some(socket);
            claim.list(listed.clone(), plan)?;
            warnings.extend(named_supervisor.instance.running.take_warnings());
            owner.on_ready(&listed, std::mem::take(&mut warnings))?;
        }
    }
    let NamedSupervisor {
        instance,
        clients,
        listen_socket,
        lifeline: kept_lifeline,
        signals,
        rollback,
        updater,
        claim,
        ..
    } = named_supervisor;
    let report = instance.conclude(|_| Ok(()));
    let Some(listen_socket) = listen_socket else { return Err(never_started(&report?)) };
    let mut report = report.unwrap_or_else(Report::from);
    updater.amend(&mut report);
    let goes_on = rollback.is_some();
    let tell_clients = |why| {
        for client in clients.values().filter(|it| it.call.is_none() || it.time_limit.is_some()) {
            match client.call {
                None if goes_on => client.tell(&FromNamedSupervisor::Again, None),
                _ => client.tell(&last_words(&report, client.time_limit.as_ref(), why), None),
            }
        }
    };
    if let Some(rollback) = rollback {
        tell_clients("the sandbox has been rolled back");
        // The name stays claimed, for the next start.
        std::mem::forget(claim);
        return Ok(Some((rollback, listen_socket)));
    }
    // An owner that has ended it has no use for the record.
    let is_wanted = lifeline.is_none() || kept_lifeline.is_some();
    let concluded = Some(claim).filter(|_| is_wanted).map_or(Ok(()), |it| it.conclude(&report));
    owner.on_end(&report);
    tell_clients(super::SANDBOX_ENDED);
    drop(signals);
    concluded.map(|()| None)
}

/// Its first process needs something on the first three descriptors.
fn no_stdio() -> io::Result<Stdio> {
    let closed = OwnedFd::from(io::pipe()?.0);
    Ok(Stdio::Pipes([closed.try_clone()?, closed.try_clone()?, closed]))
}

fn never_started(report: &Report) -> Error {
    Error::setup(match (report.outcome, &report.error) {
        (_, Some(error)) => error,
        (Outcome::TimedOut, _) => "the sandbox's --lifetime was over before it had started",
        (Outcome::OutOfMemory, _) => "the sandbox ran out of --memory before it had started",
        _ => "the sandbox was stopped before it had started",
    })
}

fn ending() -> Error {
    Error::setup("the sandbox is ending").with_remedy("start it again")
}

/// For a call that the sandbox's end has overtaken.
fn last_words(sandbox: &Report, time_limit: Option<&TimeLimit>, why: &str) -> FromNamedSupervisor {
    let Some(time_limit) = time_limit else { return FromNamedSupervisor::Failed(ending()) };
    let mut report = sandbox.clone();
    time_limit.ending.add_to(&mut report, time_limit.began.elapsed());
    report.warnings.push(why.to_owned());
    FromNamedSupervisor::Finished(Box::new(report))
}

/// A sandbox that was started before the socket's directory existed may be able to see it.
fn is_our_caller(channel: &Channel) -> io::Result<bool> {
    let (pid, uid) = channel.peer()?;
    let namespace = |process: &str| fs::read_link(format!("/proc/{process}/ns/user"));
    Ok(uid == rustix::process::geteuid().as_raw()
        && namespace(&pid.to_string())? == namespace("self")?)
}

impl NamedSupervisor<'_> {
    fn turn(&mut self) -> Result<()> {
        let time_limits =
            self.clients.values().filter_map(|client| client.time_limit.as_ref()?.due());
        let due = time_limits.chain(self.instance.due()).min();
        let is_held =
            self.rollback.is_some() || self.clients.values().any(|client| client.hold.is_some());
        let has_to_wait =
            |client: &Client| is_held && client.call.is_none() && client.hold.is_none();
        let heard =
            self.clients.iter().filter(|(_, client)| client.is_heard && !has_to_wait(client));
        let own = [(Source::Signals, self.signals.as_fd())]
            .into_iter()
            .chain(self.lifeline.map(|lifeline| (Source::Lifeline, lifeline)))
            .chain(heard.map(|(&id, client)| (Source::Client(id), client.channel.as_fd())))
            .chain(
                self.listen_socket
                    .as_ref()
                    .filter(|_| !is_held)
                    .map(|listen_socket| (Source::ListenSocket, listen_socket.as_fd())),
            )
            .map(|(source, fd)| (source, fd, PollFlags::IN));
        let instance = self
            .instance
            .interests()
            .map(|(source, fd, flags)| (Source::Instance(source), fd, flags));
        for (source, ready) in wait(instance.chain(own), due)? {
            match source {
                Source::Signals => self.on_signal()?,
                Source::Lifeline => self.on_lifeline(ready)?,
                Source::ListenSocket => self.admit(),
                Source::Client(id) => self.hear(id)?,
                Source::Instance(source) => {
                    for (call, event) in self.instance.handle(source, ready)? {
                        call.map_or(Ok(()), |call| self.on_call_event(call, event))?;
                    }
                }
            }
        }
        let (now, is_delivering) = (Instant::now(), self.instance.running.is_delivering());
        for id in self.clients.keys().copied().collect::<Vec<_>>() {
            self.steer(id, |time_limit| time_limit.keep_time(now, is_delivering))?;
        }
        self.clients.retain(|_, client| client.is_heard || client.time_limit.is_some());
        self.grant_hold();
        self.instance.keep_time()?;
        self.instance.out_of_disk.take().map_or(Ok(()), |denial| self.on_out_of_disk(&denial))
    }

    /// To one client at a time, and only once every call has its processes, so that all can be paused.
    fn grant_hold(&mut self) {
        let is_starting =
            |client: &Client| client.time_limit.as_ref().is_some_and(|it| !it.has_started);
        if self.rollback.is_some()
            || self.clients.values().any(|it| it.hold == Some(Hold::Granted) || is_starting(it))
        {
            return;
        }
        let Some(client) = self.clients.values_mut().find(|it| it.hold.is_some()) else { return };
        client.hold = Some(Hold::Granted);
        let (plan, Updater { layers, host, .. }) = (self.instance.plan, &self.updater);
        let running = self.instance.running.on_host();
        let init = (!running.is_idle()).then(|| running.pid());
        let namespace = plan.root_layers.users.as_ref().map(|range| range.namespace.as_fd());
        let fds = layers.updates.descriptors().chain(namespace);
        match Environment::of(plan, layers, host, init) {
            Some(it) => client.tell(&FromNamedSupervisor::Held(Box::new(it)), fds),
            None => client.channel.hang_up(),
        }
    }

    /// Ends the calls in progress, or with none of those, what runs in the background.
    fn on_out_of_disk(&mut self, denial: &Denial) -> Result<()> {
        let in_progress = self.clients.iter().filter(|(_, client)| client.time_limit.is_some());
        let in_progress: Vec<_> = in_progress.map(|(&id, _)| id).collect();
        if in_progress.is_empty() {
            self.has_cleared_background = true;
            return self
                .instance
                .running
                .order(None, Order::Signal(libc::SIGKILL, Recipient::Everyone));
        }
        let kill =
            |time_limit: &mut TimeLimit| time_limit.kill(Some(Cause::OutOfDisk(denial.clone())));
        in_progress.into_iter().try_for_each(|id| self.steer(id, kill))
    }

    /// Running out of descriptors must not keep us from looking after the sandbox.
    fn has_descriptors_for_call(&self) -> bool {
        let limit = rustix::process::getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let starting = self
            .clients
            .values()
            .filter(|it| it.time_limit.as_ref().map_or(it.call.is_none(), |it| !it.has_started));
        let needed = (starting.count() as u64 + 1) * DESCRIPTORS_OF_CALL + SPARE_DESCRIPTORS;
        fs::read_dir("/proc/self/fd").is_ok_and(|open| open.count() as u64 + needed <= limit)
    }

    fn on_signal(&mut self) -> Result<()> {
        match self.signals.next().step("read a signal")? {
            Some(Received::Forward(_, Recipient::CommandGroup)) => {
                self.rollback = None;
                self.instance.terminate(Cause::Cancelled)
            }
            _ => Ok(()),
        }
    }

    fn on_lifeline(&mut self, ready: PollFlags) -> Result<()> {
        let has_ended =
            |fd: &mut BorrowedFd| !matches!(rustix::io::read(*fd, &mut [0; 512]), Ok(1..));
        match self.lifeline.take_if(has_ended) {
            Some(_) if ready.contains(PollFlags::HUP) => self.instance.kill(Cause::Cancelled),
            Some(_) => self.instance.terminate(Cause::Cancelled),
            None => Ok(()),
        }
    }

    fn admit(&mut self) {
        let Some(Ok((stream, _))) = self.listen_socket.as_ref().map(UnixListener::accept) else {
            return;
        };
        let channel = Channel::from(OwnedFd::from(stream));
        let client = Client {
            channel,
            is_heard: true,
            call: None,
            time_limit: None,
            is_interrupted: false,
            hold: None,
        };
        let is_ours =
            client.channel.bound_waits(PATIENCE).and_then(|()| is_our_caller(&client.channel));
        let refusal = if !is_ours.unwrap_or(false) {
            Error::input("the sandbox takes calls only from the user and namespace that started it")
                .with_remedy("make the call from outside any sandbox")
        } else if self.clients.len() >= MAX_CALLS {
            Error::setup(format!("the sandbox has reached its limit of {MAX_CALLS} calls at once"))
                .with_remedy("wait for one to end")
        } else if !self.has_descriptors_for_call() {
            Error::setup("the sandbox's supervisor has too few descriptors for another call")
                .with_remedy("wait for one to end, or start it with a higher `ulimit -n`")
        } else {
            self.visits += 1;
            self.clients.insert(self.visits, client);
            return;
        };
        client.tell(&FromNamedSupervisor::Failed(refusal), None);
    }

    fn hear(&mut self, id: u64) -> Result<()> {
        let Some(client) = self.clients.get_mut(&id) else { return Ok(()) };
        match (client.channel.receive_with().ok().flatten(), client.call) {
            // A caller that gave up while we were stopped has reported that nothing ran.
            (Some((ToNamedSupervisor::Call(options, terminal), fds)), None)
                if !client.channel.is_hung_up() =>
            {
                self.instance.wake()?;
                match Stdio::from_parts(terminal, fds)
                    .and_then(|it| start(&mut self.instance, *options, it))
                {
                    Ok((call, time_limit)) => {
                        (client.call, client.time_limit) = (Some(call), Some(time_limit))
                    }
                    Err(error) => client.tell(&FromNamedSupervisor::Failed(error), None),
                }
                Ok(())
            }
            (Some((ToNamedSupervisor::Update(update, values), fds)), None)
                if !client.channel.is_hung_up() =>
            {
                self.update(id, *update, values, fds)
            }
            (Some((ToNamedSupervisor::Hold, _)), None) => {
                client.hold.get_or_insert(Hold::Asked);
                Ok(())
            }
            (Some((ToNamedSupervisor::Snapshot, mut fds)), None)
                if client.hold == Some(Hold::Granted) =>
            {
                fds.pop().map_or(Ok(()), |socket| self.instance.running.carry_snapshot(socket))
            }
            (Some((ToNamedSupervisor::Rollback(image), _)), None)
                if client.hold == Some(Hold::Granted)
                    && self.instance.time_limit.ending.cause.is_none() =>
            {
                let layers = Box::new(self.updater.layers.clone());
                self.rollback = self.clients.remove(&id).map(|it| Rollback {
                    image,
                    asker: it.channel,
                    layers,
                });
                self.instance.kill(Cause::Cancelled)
            }
            (Some((ToNamedSupervisor::Order(order), _)), Some(call)) => {
                client.is_interrupted |= matches!(
                    order,
                    Order::Signal(SIGHUP | SIGINT | SIGQUIT | SIGTERM, Recipient::CommandGroup)
                );
                self.instance.running.order(Some(call), order)
            }
            (Some((ToNamedSupervisor::Cancel, _)), _) => {
                self.steer(id, |time_limit| time_limit.terminate(Cause::Cancelled))
            }
            (Some((ToNamedSupervisor::Discard, fds)), Some(call)) => {
                self.instance.running.discard_output(call, &fds)
            }
            _ => {
                client.is_heard = false;
                self.steer(id, |time_limit| time_limit.kill(Some(Cause::Cancelled)))
            }
        }
    }

    fn update(
        &mut self,
        id: u64,
        update: Update,
        values: Updates,
        fds: Vec<OwnedFd>,
    ) -> Result<()> {
        let Self { instance, updater, claim, clients, .. } = self;
        let accepted = if instance.time_limit.is_running() {
            updater.accept(instance, update, values, fds)
        } else {
            Err(ending())
        };
        let answer = match accepted {
            Ok(it) => FromNamedSupervisor::Updated(Box::new(updater.apply(instance, claim, it)?)),
            Err(error) => FromNamedSupervisor::Failed(error),
        };
        clients.get(&id).iter().for_each(|client| client.tell(&answer, None));
        Ok(())
    }

    /// Takes the measure that `decide` finds for a client's call, if that is still running.
    fn steer(
        &mut self,
        id: u64,
        decide: impl FnOnce(&mut TimeLimit) -> Option<Measure>,
    ) -> Result<()> {
        let Some(Client { call, time_limit: Some(time_limit), .. }) = self.clients.get_mut(&id)
        else {
            return Ok(());
        };
        match decide(time_limit) {
            Some(Measure::Order(order)) => self.instance.running.order(*call, order),
            Some(Measure::Destroy) => self.conclude(id, None),
            None => Ok(()),
        }
    }

    fn on_call_event(&mut self, call: CallId, event: Result<Event>) -> Result<()> {
        let Some((&id, client)) = self.clients.iter_mut().find(|(_, it)| it.call == Some(call))
        else {
            return Ok(());
        };
        let Some(time_limit) = &mut client.time_limit else { return Ok(()) };
        match event {
            Ok(Event::Started { terminal, .. }) => {
                time_limit.has_started = true;
                client.tell(&FromNamedSupervisor::Started, terminal.as_ref().map(AsFd::as_fd));
            }
            Ok(Event::Stopped) => client.tell(&FromNamedSupervisor::Stopped, None),
            Ok(Event::Ended(end)) => time_limit.ending.end = Some(end),
            Ok(Event::Expired) => self.steer(id, TimeLimit::expire)?,
            Ok(Event::Gone) => self.conclude(id, None)?,
            Ok(Event::OutOfMemory | Event::Unmounted) => {}
            Err(error) => self.conclude(id, Some(error))?,
        }
        Ok(())
    }

    fn conclude(&mut self, id: u64, failure: Option<Error>) -> Result<()> {
        let Some(client) = self.clients.get_mut(&id) else { return Ok(()) };
        let (Some(call), Some(time_limit)) = (client.call, &mut client.time_limit) else {
            return Ok(());
        };
        // It gets the sandbox's own result.
        if self.instance.is_gone || self.instance.time_limit.ending.cause.is_some() {
            return Ok(());
        }
        // The command may have ended by itself just as its time ran out.
        if time_limit.ending.cause.is_some() || failure.is_some() || client.is_interrupted {
            self.instance.running.order(Some(call), Order::Kill)?;
        }
        // The command is killed with its call reaper, which `kill -9 -1` from inside is enough for.
        time_limit.ending.end.get_or_insert(End::Signaled(libc::SIGKILL));
        let Some(mut report) = self.instance.conclude_call(call, time_limit)? else {
            return Ok(());
        };
        if std::mem::take(&mut self.has_cleared_background) {
            report.warnings.push("what earlier calls left running was killed, because the sandbox ran out of disk space".into());
        }
        self.updater.amend(&mut report);
        client.time_limit = None;
        client.tell(&answer(report, failure), None);
        Ok(())
    }
}

fn answer(report: Report, failure: Option<Error>) -> FromNamedSupervisor {
    FromNamedSupervisor::Finished(Box::new(match failure {
        None => report,
        // The limit on processes has refused the call itself, and only a result has denials.
        Some(error) if error.raw_os_error() == Some(libc::EAGAIN) => {
            let mut failed = Report::from(error);
            (failed.denials, failed.warnings) = (report.denials, report.warnings);
            (failed.changes, failed.tier, failed.enforced) =
                (report.changes, report.tier, report.enforced);
            failed
        }
        Some(error) => return FromNamedSupervisor::Failed(error),
    }))
}

fn start(
    instance: &mut Instance,
    options: CallOptions,
    stdio: Stdio,
) -> Result<(CallId, TimeLimit)> {
    if instance.time_limit.ending.cause.is_some() {
        return Err(ending());
    }
    instance.check_workspace()?;
    options.check_files(instance.plan)?;
    let (timeout, grace) = options.periods(instance.plan)?;
    let mut time_limit = TimeLimit::begin(instance.plan.tier, timeout, grace, Cause::TimedOut);
    let (invocation, user) = options.into_invocation(instance.plan)?;
    (time_limit.ending.args, time_limit.ending.cwd) =
        (invocation.args.clone(), invocation.cwd.clone());
    let expiry = time_limit.expiry() - time_limit.began;
    Ok((instance.running.start_call(Call { invocation, stdio, expiry }, user)?, time_limit))
}
