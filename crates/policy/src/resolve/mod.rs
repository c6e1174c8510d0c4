//! Turns a policy and the facts of the host into a plan.

mod base;
mod base_plan;
pub(super) mod call;
pub mod env;
mod filesystem;
mod git;
mod git_config;
pub(super) mod grant;
mod home;
mod image;
mod labels;
mod layout;
pub(super) mod network;
mod own_files;
mod process;
pub(super) mod process_tier;
mod protect;
mod recording;
mod stores;
#[cfg(test)]
mod tests;
mod toolchains;
mod workspace;

use std::{ffi::OsString, path::Path};

use agentbox_core::{
    error::{Error, Result},
    plan::{self, ChangeSet, Limits, Namespace, Plan, Process, Seccomp, Size, Tier},
};
use agentbox_host::{Host, lookup};

pub use self::{
    base_plan::base_plan,
    own_files::{create_output, refuse_fifo},
    process::{ids_in_image, no_core_dumps},
};
use self::{filesystem::Request, image::Image};
use crate::{Layers, Settings, home::Home, profile, root::Wanted, values};

/// Less than this does not start a program. It is Docker's minimum too.
const MIN_MEMORY: Size = Size::mebibytes(6);

/// As [`plan`], with the audit log open.
pub fn plan_to_run(mut layers: Layers, args: Vec<OsString>, host: &Host) -> Result<Plan> {
    // One that is named may be within the command's reach, and must exist to be guarded.
    let mut log = network::audit_log(&layers.settings, host);
    if let Some(log) = log.as_mut().filter(|log| !log.is_default) {
        network::open_log(log, host)?;
        layers.guarded.push(values::UserPath(log.path.clone()));
    }
    let mut interrupted = agentbox_workspace::finish_interrupted();
    let home = layers.settings.filesystem.home.as_ref().map(|name| Home::open(name, host));
    let home = home.transpose()?.map(|home| (home, layers.settings.agent.copy.clone()));
    let mut plan = plan(layers, args, host)?;
    home.map_or(Ok(()), |(home, copies)| home.furnish(&mut plan, &copies, host))?;
    plan.warnings.append(&mut interrupted);
    log.iter_mut().filter(|log| log.is_default).try_for_each(|log| network::open_log(log, host))?;
    plan.network.audit_log = log;
    Ok(plan)
}

pub fn plan(layers: Layers, args: Vec<OsString>, host: &Host) -> Result<Plan> {
    let tier = crate::trust::tier_of(&layers.settings)?.unwrap_or_default();
    lookup::conclusive(|| resolve(layers, args, host)).map_err(|error| error.on_tier(tier))
}

fn resolve(layers: Layers, args: Vec<OsString>, host: &Host) -> Result<Plan> {
    let Layers { settings, mut guarded, root, stays, change_set, updates, image_id: _ } = layers;
    let mut settings = settings.with_defaults()?;
    let applies = recording::stand_in_for_writes(&mut settings);
    let has_mounts = settings.tier != Some(Tier::Process);
    if !has_mounts {
        process_tier::check_settings(&settings)?;
    }
    let image = root.as_deref().map(Image::open).transpose()?;
    let image = image.as_ref();
    if Wanted::of(&settings)?.is_writable && image.is_none() {
        return Err(Error::input(
            "--root cow needs an image, since the host's system is never writable",
        )
        .with_remedy("add --image NAME or --tools A,B"));
    }
    let args = if stays { Vec::new() } else { process::command(&settings, image, args)? };
    let lifetime = stays.then(|| defaulted(settings.limits.lifetime, "limits.lifetime"));
    guarded.extend(settings.process.env_files.iter().chain(&settings.process.seccomp).cloned());
    // The next run would execute whatever the command put in its place.
    guarded.extend(std::env::current_exe().map(values::UserPath));
    let mut warnings = Vec::new();

    let limits = limits(&settings)?;
    let mut user = process::user(settings.process.user.as_ref(), image, host)?;
    let hostname = process::hostname(&settings)?;
    let mut network = network::network(&settings, updates, host, &mut warnings)?;
    let base = base::mounts(image, host, &user, hostname, limits.memory, &network);
    let request =
        Request { settings: &settings, guarded: &guarded, change_set, home: &user.home, stays };
    let mut view = filesystem::view(request, base, image, host, &mut warnings)?;
    let capabilities = process::capabilities(&settings, image, user.ids, &view.layout, host)?;
    let scratch = (!has_mounts).then(|| process_tier::scratch(&mut view, host)).transpose()?;
    scratch.iter().for_each(|scratch| user.home = scratch.home());
    let env = env::variables(&settings, &view, image, &network, &user.home, host)?;
    let recording = view.recording.map(|recording| ChangeSet { applies, ..recording });
    let mut mounts = view.layout.into_mounts();
    if let Some(name) = &settings.filesystem.home {
        let home = home::Request { name, settings: &settings, image, network: &network };
        home.apply(&mut mounts, &user.home, host)?;
    }
    let mounts = match image {
        Some(image) => image.beneath(mounts)?,
        None => mounts,
    };
    if network.terminates_tls() {
        network.trust = stores::find(&mounts, image, &env, &user.home);
    }
    let mut plan = Plan {
        version: plan::FORMAT_VERSION,
        tier: settings.tier.unwrap_or_default(),
        strict: settings.strict.unwrap_or_default(),
        explain: settings.explain.unwrap_or_default(),
        lifetime: lifetime.transpose()?,
        seccomp: seccomp(&settings, &capabilities.names(), host, &mut warnings)?,
        process: Process {
            args,
            env,
            cwd: view.cwd,
            user: user.ids,
            groups: user.groups,
            capabilities,
            rlimits: process::rlimits(&settings.limits.ulimits)?,
            attributes: labels::attributes(&settings)?,
        },
        namespaces: Namespace::OF_A_SANDBOX.into(),
        hostname: hostname.to_owned(),
        mounts,
        recording,
        workspace: view.workspace,
        audit: view.audit,
        git: view.git,
        hidden: view.hidden,
        has_toolchains: settings.filesystem.toolchains == Some(true) && root.is_none(),
        root_layers: image.map(Image::layers).transpose()?.unwrap_or_default(),
        image: root.clone(),
        home_lock: None,
        limits,
        scratch,
        network,
        warnings,
    };
    if !has_mounts {
        process_tier::fit(&mut plan, host)?;
    }
    Ok(plan)
}

/// A key that `policies/default.toml` sets.
fn defaulted<T>(value: Option<T>, key: &str) -> Result<T> {
    value.ok_or_else(|| Error::input(format!("the policy does not set `{key}`")))
}

fn limits(settings: &Settings) -> Result<Limits> {
    let limits = &settings.limits;
    let memory = defaulted(limits.memory, "limits.memory")?;
    if memory < MIN_MEMORY {
        return Err(Error::input(format!(
            "a memory limit of {memory} is too small to start a program"
        ))
        .with_remedy(format!("give --memory at least {MIN_MEMORY}; a bare number counts bytes")));
    }
    Ok(Limits {
        memory,
        cpus: defaulted(limits.cpus, "limits.cpus")?,
        pids: defaulted(limits.pids, "limits.pids")?.0,
        timeout: defaulted(limits.timeout, "limits.timeout")?,
        stop_timeout: defaulted(limits.stop_timeout, "limits.stop_timeout")?,
        disk: defaulted(limits.disk, "limits.disk")?,
        max_output: defaulted(limits.max_output, "limits.max_output")?,
    })
}

pub fn seccomp(
    settings: &Settings,
    capabilities: &[String],
    host: &Host,
    warnings: &mut Vec<String>,
) -> Result<Seccomp> {
    let allow = settings.process.allow_syscalls.iter().map(|call| call.0.clone()).collect();
    let Some(file) = &settings.process.seccomp else {
        return Ok(Seccomp { profile: None, allow });
    };
    let file = file.expand(&host.home, Path::new(""));
    let context = profile::Context { capabilities, kernel: agentbox_host::kernel_version() };
    let profile =
        profile::parse(&own_files::read_input(&file, "seccomp profile", host)?, &context, warnings)
            .map_err(|error| error.within(file.display()))?;
    Ok(Seccomp { profile: Some(profile), allow })
}
