//! A folder of schedules with the `MSCCL_CONFIG` file that lists them.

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
    /// The entries that the config file had for them.
    replaced: Vec<ConfigEntry>,
    others: Vec<ConfigEntry>,
}

impl Folder {
    /// For calls like `job`, of any size. Makes the folder if need be.
    pub fn open(path: &Path, job: &Job) -> Result<Self> {
        fs::create_dir_all(path).with_context(|| format!("cannot create {}", path.display()))?;
        let mut prefix = format!("{}-{}r-", job.operation, job.ranks);
        if job.operation.has_root() {
            prefix += &format!("root{}-", job.root);
        }
        let (config, mut entries) = (path.join(CONFIG), Vec::new());
        if config.exists() {
            let read = xml::read_config_file(&config);
            entries = read.with_context(|| format!("cannot add to {}", config.display()))?;
        }
        let (replaced, others) = entries.into_iter().partition(|entry: &ConfigEntry| {
            let name = entry.path.display().to_string();
            entry.is_beside && name.starts_with(&prefix) && !name.contains('/')
        });
        Ok(Self {
            path: path::absolute(path)?,
            prefix,
            replaced,
            others,
        })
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
        let mut file = self.file_name(name);
        for number in 2.. {
            if !self.path.join(&file).exists() {
                break;
            }
            file = self.file_name(&format!("{name}-{number}"));
        }
        self.write(&file, &xml::write(schedule))?;
        Ok(file)
    }

    /// Gives the file's path.
    pub fn write_config(&self, rules: &[Rule]) -> Result<PathBuf> {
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
        entries.extend(self.others.iter().cloned());
        self.write(CONFIG, &xml::write_config(&entries))
    }

    /// Takes the schedules that `rules` name from `drafts`, in place of those of an earlier run.
    /// Gives the config file's path.
    pub fn publish(&self, rules: &[Rule], drafts: &Self) -> Result<PathBuf> {
        for Rule { way, .. } in rules {
            self.write(&way.file, &fs::read_to_string(drafts.path.join(&way.file))?)?;
        }
        let config = self.write_config(rules)?;
        for ConfigEntry { path, .. } in &self.replaced {
            if rules.iter().all(|rule| Path::new(&rule.way.file) != path) {
                // Several entries may name it, and one that stays behind does no harm.
                let _ = fs::remove_file(self.path.join(path));
            }
        }
        Ok(config)
    }

    fn write(&self, file: &str, text: &str) -> Result<PathBuf> {
        let path = self.path.join(file);
        fs::write(&path, text).with_context(|| format!("cannot write {}", path.display()))?;
        Ok(path)
    }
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
            xml::read_config_file(&kept.publish(&rules, &drafts).unwrap()).unwrap()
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
}
