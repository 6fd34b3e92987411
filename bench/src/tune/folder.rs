//! A folder of schedules with the `MSCCL_CONFIG` file that lists them.

use std::collections::BTreeMap;
use std::fs;
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result};
use oxccl::Protocol;
use oxccl::algorithms::xml::{self, ConfigEntry};
use oxccl::algorithms::{self, Schedule};

use super::rules::Rule;
use crate::job::Job;

const CONFIG: &str = "config.xml";

pub struct Folder {
    path: PathBuf,
    /// What the names of the files for this collective, rank count and root start with.
    prefix: String,
}

impl Folder {
    /// For calls like `job`, of any size. Makes the folder if need be.
    pub fn open(path: &Path, job: &Job) -> Result<Self> {
        fs::create_dir_all(path).with_context(|| format!("cannot create {}", path.display()))?;
        let mut prefix = format!("{}-{}r-", job.operation, job.ranks);
        if job.operation.has_root() {
            prefix += &format!("root{}-", job.root);
        }
        let path = path::absolute(path)?;
        let folder = Self { path, prefix };
        folder.listed()?;
        Ok(folder)
    }

    /// The config file's entries for these calls, and its others.
    fn listed(&self) -> Result<(Vec<ConfigEntry>, Vec<ConfigEntry>)> {
        let (config, mut entries) = (self.path.join(CONFIG), Vec::new());
        if config.exists() {
            let read = xml::read_config_file(&config);
            entries = read.with_context(|| format!("cannot add to {}", config.display()))?;
        }
        Ok(entries.into_iter().partition(|entry| {
            let name = entry.path.display().to_string();
            entry.is_beside && name.starts_with(&self.prefix) && !name.contains('/')
        }))
    }

    pub fn file_name(&self, name: &str) -> String {
        let plain = name.replace(
            |letter: char| letter.is_whitespace() || letter.is_control(),
            "_",
        );
        format!("{}{plain}.xml", self.prefix)
    }

    /// Writes a schedule, and gives its file's name, which has a number if `name` is taken.
    pub fn add(&self, name: &str, schedule: &Schedule) -> Result<String> {
        let file = self.vacant(&self.file_name(name), &[]);
        self.write(&file, &xml::write(schedule))?;
        Ok(file)
    }

    /// `file`, with a number if it exists and is not `spent`.
    fn vacant(&self, file: &str, spent: &[PathBuf]) -> String {
        let mut vacant = file.to_owned();
        for number in 2.. {
            if spent.contains(&PathBuf::from(&vacant)) || !self.path.join(&vacant).exists() {
                break;
            }
            vacant = format!("{}-{number}.xml", file.trim_end_matches(".xml"));
        }
        vacant
    }

    /// Lists only `rules`. Gives the file's path.
    pub fn write_config(&self, rules: &[Rule]) -> Result<PathBuf> {
        self.write(CONFIG, &xml::write_config(&entries(rules)))
    }

    /// Takes the schedules that `rules` name from `drafts`, in place of those of an earlier run,
    /// unless they were `given` to this one. Gives the config file's path.
    pub fn publish(&self, rules: &[Rule], drafts: &Self, given: &[PathBuf]) -> Result<PathBuf> {
        // Only now, since another run may have added to it while this one was timing.
        let (replaced, others) = self.listed()?;
        let listed = others.iter().map(|entry| match entry.is_beside {
            true => self.path.join(&entry.path),
            false => entry.path.clone(),
        });
        let needed = listed.chain(given.iter().cloned());
        let needed: Vec<_> = needed.flat_map(fs::canonicalize).collect();
        let mut spent: Vec<_> = replaced.into_iter().map(|entry| entry.path).collect();
        spent.retain(|file| {
            fs::canonicalize(self.path.join(file)).is_ok_and(|path| !needed.contains(&path))
        });

        let (mut entries, mut copies) = (entries(rules), BTreeMap::<PathBuf, PathBuf>::new());
        for ConfigEntry { path, .. } in &mut entries {
            if !copies.contains_key(path) {
                let file = self.vacant(&path.display().to_string(), &spent);
                self.write(&file, &fs::read_to_string(drafts.path.join(&path))?)?;
                spent.retain(|old| old != Path::new(&file));
                copies.insert(path.clone(), file.into());
            }
            *path = copies[path].clone();
        }
        entries.extend(others);
        let config = self.write(CONFIG, &xml::write_config(&entries))?;
        for file in spent {
            // Several entries may name it, and one that stays behind does no harm.
            let _ = fs::remove_file(self.path.join(file));
        }
        Ok(config)
    }

    fn write(&self, file: &str, text: &str) -> Result<PathBuf> {
        let path = self.path.join(file);
        // A full disk must not cost what the file held.
        let draft = self.path.join(format!(".draft-{}", std::process::id()));
        let written = fs::write(&draft, text).and_then(|()| fs::rename(&draft, &path));
        let written = written.inspect_err(|_| drop(fs::remove_file(&draft)));
        written.with_context(|| format!("cannot write {}", path.display()))?;
        Ok(path)
    }
}

/// Neighbours that differ only in their sizes become one.
fn entries(rules: &[Rule]) -> Vec<ConfigEntry> {
    let mut entries: Vec<ConfigEntry> = Vec::new();
    for next in rules.iter().map(entry) {
        let continues = |last: &&mut ConfigEntry| {
            let sizes = next.sizes;
            last.sizes.max == sizes.min.checked_sub(1)
                && ConfigEntry {
                    sizes,
                    ..(*last).clone()
                } == next
        };
        match entries.last_mut().filter(continues) {
            Some(last) => last.sizes.max = next.sizes.max,
            None => entries.push(next),
        }
    }
    entries
}

fn entry(Rule { way, sizes, .. }: &Rule) -> ConfigEntry {
    ConfigEntry {
        path: way.file.clone().into(),
        is_beside: true,
        sizes: *sizes,
        protocol: Some(match way.protocol {
            Protocol::Ll => algorithms::Protocol::Ll,
            Protocol::Ll128 => algorithms::Protocol::Ll128,
            _ => algorithms::Protocol::Simple,
        }),
        is_direct: way.protocol == Protocol::Direct,
        blocks: Some(way.blocks),
    }
}

#[cfg(test)]
mod tests {
    use oxccl::Collective;
    use oxccl::algorithms::SizeRange;

    use super::super::rules::tests::rules;
    use super::*;
    use crate::job::Operation;

    #[test]
    fn equal_neighbours_merge_and_a_run_replaces_only_its_own_kind() {
        let [folder, scratch] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let tune = |collective, ranks, root, name| {
            let mut job = rules("")[0].job;
            (job.operation, job.ranks, job.root) = (Operation::Collective(collective), ranks, root);
            let [kept, drafts] =
                [&folder, &scratch].map(|it| Folder::open(it.path(), &job).unwrap());
            let mut rules = rules(&kept.file_name(name));
            rules[2].way.protocol = Protocol::Direct;
            drafts.write(&rules[0].way.file, "").unwrap();
            xml::read_config_file(&kept.publish(&rules, &drafts, &[]).unwrap()).unwrap()
        };
        tune(Collective::ReduceScatter, 2, 0, "ring");
        tune(Collective::Reduce, 2, 0, "tree");
        tune(Collective::Reduce, 2, 1, "ring");
        tune(Collective::Reduce, 20, 0, "ring");
        let entries = tune(Collective::Reduce, 2, 0, "my ring");
        let expected = [
            "reduce-2r-root0-my_ring.xml",
            "reduce-20r-root0-ring.xml",
            "reduce-2r-root1-ring.xml",
            "reduce_scatter-2r-ring.xml",
        ];
        let terms = entries.iter().map(|entry| {
            let SizeRange { min, max } = entry.sizes;
            assert!(folder.path().join(&entry.path).exists());
            (
                entry.path.to_str().unwrap(),
                min,
                max.unwrap(),
                entry.is_direct,
            )
        });
        let both = |file| [(file, 1024, 8192, false), (file, 8193, 16384, true)];
        assert_eq!(Vec::from_iter(terms), expected.map(both).concat());
        assert_eq!(fs::read_dir(&folder).unwrap().count(), expected.len() + 1);
    }

    #[test]
    fn a_run_loses_nothing_that_is_not_its_own() {
        let [folder, scratch] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let job = rules("")[0].job;
        let [kept, drafts] = [&folder, &scratch].map(|it| Folder::open(it.path(), &job).unwrap());
        let [unlisted, given, shared] = ["ring", "given", "shared"].map(|it| kept.file_name(it));
        for file in [&unlisted, &given, &shared] {
            kept.write(file, "the user's").unwrap();
        }
        // As if written while the run was timing.
        let beside = |file: &str| entry(&rules(file)[0]);
        let other = beside(&format!("./{shared}"));
        let earlier = [beside(&given), beside(&shared), other.clone()];
        kept.write(CONFIG, &xml::write_config(&earlier)).unwrap();

        drafts.write(&unlisted, "the winner").unwrap();
        let arguments = [folder.path().join(&given)];
        let text = |file: &Path| fs::read_to_string(folder.path().join(file)).unwrap();
        let config = kept.publish(&rules(&unlisted), &drafts, &arguments);
        let entries = xml::read_config_file(&config.unwrap()).unwrap();
        assert_eq!(text(&entries[0].path), "the winner");
        assert_eq!(entries[1..], [other]);
        for file in [unlisted, given, shared] {
            assert_eq!(text(file.as_ref()), "the user's");
        }
    }
}
