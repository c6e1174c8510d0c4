//! Policies, and how one becomes a plan.

pub mod agent;
pub mod explain;
pub mod file;
pub mod hint;
pub mod home;
pub mod learn;
pub mod network_values;
pub mod private_home;
pub mod profile;
pub mod resolve;
pub mod root;
mod schema;
mod settings;
mod table;
pub mod trust;
pub mod update;
pub mod values;

use std::sync::Arc;

use agentbox_core::plan::{Label, Updates, image::ImageRoot, reference::Digest};
use serde::{Deserialize, Serialize};

use self::values::UserPath;
pub use self::{
    resolve::{
        base_plan,
        call::{CallOptions, ChosenUser},
        create_output,
        grant::unfit_as_workspace,
        ids_in_image, no_core_dumps, plan, plan_to_run,
    },
    schema::schema,
    settings::{Limits, Network, Settings},
};

/// A policy and the flags on top of it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Layers {
    pub settings: Settings,
    /// Host files that shape this run or record it, and that the command must not change.
    pub guarded: Vec<UserPath>,
    /// The name for the change set of a `cow` workspace.
    pub change_set: Option<Label>,
    /// Whether the sandbox stays and takes calls, rather than running one command.
    pub stays: bool,
    /// A stored image that takes the place of the one that the settings name.
    pub image_id: Option<Digest>,
    #[serde(default)]
    pub updates: Updates,
    /// The image or tools that the settings name, once they have been found.
    #[serde(skip)]
    pub root: Option<Arc<ImageRoot>>,
}

impl From<file::Loaded> for Layers {
    fn from(loaded: file::Loaded) -> Self {
        Self {
            settings: loaded.settings,
            guarded: loaded.files.into_iter().map(|file| UserPath(file.path)).collect(),
            ..Self::default()
        }
    }
}
