use std::fs;
use std::io::Write;
use std::os::unix::fs::symlink;
use std::time::Duration;

use futures::FutureExt;
use tempfile::TempDir;

use super::*;

fn service(name: &str) -> String {
    format!("apiVersion: v1\nkind: Service\nmetadata: {{name: {name}}}\nspec: {{}}\n")
}

/// Each change as `file=services`, or `file!` for an error.
fn summary(changes: Vec<FileChange>) -> Vec<String> {
    let name = |object| match object {
        Object::Service(service) => service.metadata.name.unwrap(),
        other => panic!("unexpected {other:?}"),
    };
    let describe = |FileChange { path, objects }| {
        let file = path.file_name().unwrap().display();
        match objects {
            Ok(objects) => format!(
                "{file}={}",
                objects.into_iter().map(name).collect::<String>()
            ),
            Err(_) => format!("{file}!"),
        }
    };
    changes.into_iter().map(describe).collect()
}

struct Folder {
    root: TempDir,
    watch: FolderWatch,
}

impl Folder {
    /// Watches `live`, which holds `a.yaml`.
    fn new() -> Self {
        let root = TempDir::new().unwrap();
        fs::create_dir(root.path().join("live")).unwrap();
        let watch = FolderWatch::new(&root.path().join("live")).unwrap();
        let mut folder = Self { root, watch };
        folder.write("live/a.yaml", "one");
        assert_eq!(folder.changes(), ["a.yaml=one"]);
        folder
    }

    fn path(&self, path: &str) -> PathBuf {
        self.root.path().join(path)
    }

    fn write(&self, path: &str, name: &str) {
        fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        fs::write(self.path(path), service(name)).unwrap();
    }

    fn rename(&self, from: &str, to: &str) {
        fs::rename(self.path(from), self.path(to)).unwrap();
    }

    fn link(&self, path: &str, target: &str) {
        symlink(target, self.path("new-link")).unwrap();
        self.rename("new-link", path);
    }

    /// The kernel queues an event before the call that caused it returns, so nothing need wait.
    fn changes(&mut self) -> Vec<String> {
        summary(
            self.watch
                .next()
                .now_or_never()
                .transpose()
                .unwrap()
                .unwrap_or_default(),
        )
    }

    async fn awaited_changes(&mut self) -> Vec<String> {
        let next = tokio::time::timeout(Duration::from_secs(60), self.watch.next());
        summary(next.await.unwrap().unwrap())
    }
}

#[tokio::test]
async fn an_empty_folder_is_reported_at_once() {
    let dir = TempDir::new().unwrap();
    let mut watch = FolderWatch::new(dir.path()).unwrap();
    assert!(watch.next().now_or_never().unwrap().unwrap().is_empty());
}

#[test]
fn a_missing_folder_is_an_error() {
    let dir = TempDir::new().unwrap();
    let error = FolderWatch::new(&dir.path().join("absent")).err().unwrap();
    assert!(
        format!("{error:#}").contains("absent: No such file"),
        "{error:#}"
    );
}

#[tokio::test]
async fn only_files_whose_content_changed_are_reported() {
    let mut folder = Folder::new();
    folder.write("live/a.yaml", "one");
    folder.write("live/b.yml", "two");
    assert_eq!(folder.changes(), ["b.yml=two"]);
    folder.rename("live/b.yml", "live/c.yaml");
    assert_eq!(folder.changes(), ["b.yml=", "c.yaml=two"]);
    fs::write(folder.path("live/c.yaml"), "a: [").unwrap();
    fs::remove_file(folder.path("live/a.yaml")).unwrap();
    assert_eq!(folder.changes(), ["a.yaml=", "c.yaml!"]);
}

#[tokio::test]
async fn a_file_is_not_read_until_its_writer_closes_it() {
    let mut folder = Folder::new();
    for name in ["a.yaml", "b.yaml"] {
        let mut file = File::create(folder.path("live").join(name)).unwrap();
        assert_eq!(folder.changes(), [""; 0]);
        file.write_all(service("two").as_bytes()).unwrap();
        assert_eq!(folder.changes(), [""; 0]);
        drop(file);
        assert_eq!(folder.awaited_changes().await, [format!("{name}=two")]);
    }
}

#[tokio::test]
async fn rapid_rewrites_never_show_an_empty_file() {
    let mut folder = Folder::new();
    let path = folder.path("live/a.yaml");
    let writer = std::thread::spawn(move || {
        for round in 0..=2000 {
            fs::write(&path, service(&format!("v{round}"))).unwrap();
        }
    });
    let mut last = String::new();
    while last != "a.yaml=v2000" {
        for change in folder.awaited_changes().await {
            assert!(change.starts_with("a.yaml=v"), "{change}");
            last = change;
        }
    }
    writer.join().unwrap();
}

#[tokio::test]
async fn temporary_files_and_pipes_are_ignored_and_a_rename_counts() {
    let mut folder = Folder::new();
    for name in [
        ".a.yaml.swp",
        ".#a.yaml",
        "#a.yaml#",
        "a.yaml~",
        "a.yaml.tmp",
        "sub/b.yaml",
    ] {
        folder.write(&format!("live/{name}"), "two");
    }
    nix::unistd::mkfifo(
        &folder.path("live/pipe.yaml"),
        nix::sys::stat::Mode::S_IRWXU,
    )
    .unwrap();
    assert_eq!(folder.changes(), [""; 0]);
    folder.rename("live/a.yaml.tmp", "live/a.yaml");
    assert_eq!(folder.changes(), ["a.yaml=two"]);
}

#[tokio::test]
async fn a_config_map_swap_is_followed() {
    let mut folder = Folder::new();
    folder.write("live/..v1/b.yaml", "two");
    folder.link("live/..data", "..v1");
    symlink("..data/b.yaml", folder.path("live/b.yaml")).unwrap();
    assert_eq!(folder.changes(), ["b.yaml=two"]);
    folder.write("live/..v2/b.yaml", "three");
    folder.link("live/..data", "..v2");
    assert_eq!(folder.changes(), ["b.yaml=three"]);
    fs::remove_dir_all(folder.path("live/..v1")).unwrap();
    assert_eq!(folder.changes(), [""; 0]);
}

#[tokio::test]
async fn a_links_target_is_followed_outside_the_folder() {
    let mut folder = Folder::new();
    folder.link("live/b.yaml", "../store/b.txt");
    assert_eq!(folder.changes(), ["b.yaml!"]);
    for name in ["two", "three"] {
        folder.write("store/b.txt", name);
        assert_eq!(folder.changes(), [format!("b.yaml={name}")]);
    }
    fs::hard_link(folder.path("store/b.txt"), folder.path("live/c.yaml")).unwrap();
    assert_eq!(folder.changes(), ["c.yaml=three"]);
}

#[tokio::test]
async fn a_lost_folder_keeps_its_files_until_a_new_one_has_some() {
    let mut folder = Folder::new();
    fs::remove_dir_all(folder.path("live")).unwrap();
    assert_eq!(folder.changes(), ["live!"]);
    fs::create_dir(folder.path("live")).unwrap();
    assert_eq!(folder.changes(), [""; 0]);
    folder.write("live/b.yaml", "two");
    assert_eq!(folder.changes(), ["live=", "a.yaml=", "b.yaml=two"]);
}

#[tokio::test]
async fn a_folder_replaced_by_rename_or_link_is_watched_again() {
    let mut folder = Folder::new();
    folder.write("v2/a.yaml", "two");
    folder.write("v3/a.yaml", "three");
    folder.rename("live", "v1");
    folder.link("live", "v2");
    assert_eq!(folder.changes(), ["a.yaml=two"]);
    folder.link("live", "v3");
    assert_eq!(folder.changes(), ["a.yaml=three"]);
    folder.write("v2/b.yaml", "old");
    folder.write("v3/c.yaml", "new");
    assert_eq!(folder.changes(), ["c.yaml=new"]);
}

#[tokio::test]
async fn changes_lost_in_a_queue_overflow_are_found() {
    let mut folder = Folder::new();
    let limit = fs::read_to_string("/proc/sys/fs/inotify/max_queued_events").unwrap();
    // Equal events in a row would be merged.
    let mut noise = ["live/x", "live/y"].map(|name| File::create(folder.path(name)).unwrap());
    for event in 0..=limit.trim().parse::<usize>().unwrap() {
        noise[event % 2].write_all(b".").unwrap();
    }
    folder.rename("live/a.yaml", "live/b.yaml");
    assert_eq!(folder.changes(), ["a.yaml=", "b.yaml=one"]);
}
