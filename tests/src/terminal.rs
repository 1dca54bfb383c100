//! A real terminal of 80 by 30, by tmux.

use std::{
    process::Command,
    sync::atomic::{AtomicU32, Ordering},
};

use anyhow::{Result, ensure};

use crate::{CommandExt, Namespace, Process, Sandbox, eventually};

pub struct Terminal {
    namespace: Namespace,
    socket: String,
    _server: Process,
}

impl Terminal {
    /// Runs the command, and then shows `exit STATUS`. The line of `env` may set variables for it.
    pub fn run(namespace: &Namespace, env: &str, command: &Command) -> Result<Self> {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        let socket = format!(
            "{}/tmux{}",
            Sandbox::DIR,
            NEXT.fetch_add(1, Ordering::Relaxed)
        );
        let mut server = namespace.command("tmux")?;
        server
            .args(["-f", "/dev/null", "-u", "-S", &socket, "-D"])
            .env_remove("NO_COLOR");
        let terminal = Self {
            _server: namespace.spawn("tmux", server)?,
            namespace: namespace.clone(),
            socket,
        };
        eventually("tmux listens", || {
            terminal.tmux(&["-N", "show-options", "-g"])
        })?;
        let script = format!(r#"{env} "$@"; echo "exit $?"; exec cat"#);
        let mut words = vec![
            "new-session",
            "-d",
            "-x",
            "80",
            "-y",
            "30",
            "sh",
            "-c",
            &script,
            "sh",
        ];
        let own = [command.get_program()]
            .into_iter()
            .chain(command.get_args());
        words.extend(own.filter_map(|word| word.to_str()));
        terminal.tmux(&words)?;
        Ok(terminal)
    }

    fn tmux(&self, words: &[&str]) -> Result<String> {
        let mut tmux = self.namespace.command("tmux")?;
        tmux.args(["-u", "-S", &self.socket]).args(words).read()
    }

    /// With what has scrolled off. A line that the terminal had to break is joined again.
    pub fn text(&self) -> Result<String> {
        self.tmux(&["capture-pane", "-p", "-J", "-S", "-"])
    }

    pub fn has_red(&self) -> Result<bool> {
        let painted = self.tmux(&["capture-pane", "-p", "-e", "-S", "-"])?;
        Ok(["\x1b[31m", "\x1b[38;5;1m"]
            .iter()
            .any(|red| painted.contains(red)))
    }

    pub fn wait_for(&self, phrases: &[&str]) -> Result<String> {
        eventually(&format!("the terminal shows {phrases:?}"), || {
            let text = self.text()?;
            ensure!(phrases.iter().all(|phrase| text.contains(phrase)), "{text}");
            Ok(text)
        })
    }

    pub fn type_keys(&self, keys: &[&str]) -> Result<()> {
        self.tmux(&[&["send-keys"], keys].concat()).map(drop)
    }
}
