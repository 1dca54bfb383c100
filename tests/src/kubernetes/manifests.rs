//! A folder for `nodeport run --manifests`, with a file for each object.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::Result;
use serde_json::Value;

use super::{Cluster, text};
use crate::Sandbox;

const FOLDER: &str = "manifests";

#[derive(Clone)]
pub struct Manifests {
    sandbox: Sandbox,
}

impl Manifests {
    pub fn new(sandbox: &Sandbox) -> Result<Self> {
        let manifests = Self {
            sandbox: sandbox.clone(),
        };
        fs::create_dir_all(sandbox.outside(manifests.dir()))?;
        Ok(manifests)
    }

    /// The folder, as processes in the sandbox name it.
    pub fn dir(&self) -> PathBuf {
        Path::new(Sandbox::DIR).join(FOLDER)
    }

    /// Puts a file in place by an atomic rename.
    pub fn write(&self, name: &str, contents: &str) -> Result<()> {
        self.sandbox
            .write(&format!("{FOLDER}/{name}"), contents)
            .map(drop)
    }

    pub fn remove(&self, name: &str) -> Result<()> {
        Ok(fs::remove_file(
            self.sandbox.outside(self.dir().join(name)),
        )?)
    }

    fn uid_in(&self, name: &str) -> Option<String> {
        let file = fs::read(self.sandbox.outside(self.dir().join(name))).ok()?;
        let stored = serde_json::from_slice(&file).ok()?;
        text(&stored, "/metadata/uid").ok().map(String::from)
    }
}

impl Cluster for Manifests {
    fn apply_object(&self, object: &Value) -> Result<Value> {
        let name = file_name(object)?;
        // As on an API server, an object keeps its UID until it is deleted.
        let uid = match self.uid_in(&name) {
            Some(uid) => uid,
            None => fs::read_to_string("/proc/sys/kernel/random/uuid")?,
        };
        let mut stored = object.clone();
        stored["metadata"]["uid"] = uid.trim().into();
        self.write(&name, &format!("{stored:#}\n"))?;
        Ok(stored)
    }

    fn delete_object(&self, object: &Value) -> Result<()> {
        self.remove(&file_name(object)?)
    }
}

fn file_name(object: &Value) -> Result<String> {
    let kind = text(object, "/kind")?.to_lowercase();
    Ok(format!("{kind}-{}.yaml", text(object, "/metadata/name")?))
}
