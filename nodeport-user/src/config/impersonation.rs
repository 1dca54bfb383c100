//! kubectl's flags for acting as somebody else.

use std::sync::OnceLock;

use kube::config::AuthInfo;

/// Kept for the process, because `Common` is released and can gain no field.
static CHOSEN: OnceLock<Impersonation> = OnceLock::new();

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Options of every command")]
pub(crate) struct Impersonation {
    /// The user or service account to act as at the API server
    #[arg(id = "as", long = "as", global = true, value_name = "USER")]
    user: Option<String>,

    /// A group to act as, with --as; may be repeated
    #[arg(
        id = "as_group",
        long = "as-group",
        global = true,
        value_name = "GROUP"
    )]
    groups: Vec<String>,

    /// The UID to act as, with --as
    #[arg(id = "as_uid", long = "as-uid", global = true, value_name = "UID")]
    uid: Option<String>,
}

impl Impersonation {
    /// Makes every later client act so.
    pub(crate) fn choose(self) {
        CHOSEN.get_or_init(|| self);
    }

    pub(crate) fn apply_chosen(user: &mut AuthInfo) {
        let Some(chosen) = CHOSEN.get() else { return };
        user.impersonate = chosen.user.clone().or(user.impersonate.take());
        user.impersonate_uid = chosen.uid.clone().or(user.impersonate_uid.take());
        if !chosen.groups.is_empty() {
            user.impersonate_groups = Some(chosen.groups.clone());
        }
    }
}
