//! A folder of schedules with the `MSCCL_CONFIG` file that lists them.

use std::fs;
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result};
use oxccl::algorithms::xml::{self, ConfigEntry};
use oxccl::algorithms::{self, Schedule};
use oxccl::{Collective, Protocol};

use super::rules::Rule;

const CONFIG: &str = "config.xml";

pub struct Folder {
    path: PathBuf,
    /// What the names of this collective's files start with.
    prefix: String,
    /// The entries that the config file had for other collectives.
    others: Vec<ConfigEntry>,
}

impl Folder {
    /// Makes the folder if need be, so that a bad path costs no run.
    pub fn open(path: &Path, collective: Collective) -> Result<Self> {
        fs::create_dir_all(path).with_context(|| format!("cannot create {}", path.display()))?;
        let (config, prefix) = (path.join(CONFIG), format!("{collective}-"));
        let mut others = Vec::new();
        if config.exists() {
            let entries = xml::read_config_file(&config);
            others = entries.with_context(|| format!("cannot add to {}", config.display()))?;
        }
        others.retain(|entry| {
            !(entry.is_beside && entry.path.display().to_string().starts_with(&prefix))
        });
        Ok(Self {
            path: path::absolute(path)?,
            prefix,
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

    /// Takes the schedules that `rules` name from `drafts`, and gives the config file's path.
    pub fn publish(&self, rules: &[Rule], drafts: &Self) -> Result<PathBuf> {
        for Rule { way, .. } in rules {
            self.write(&way.file, &fs::read_to_string(drafts.path.join(&way.file))?)?;
        }
        self.write_config(rules)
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
    use oxccl::algorithms::SizeRange;

    use super::super::rules::tests::rules;
    use super::*;

    #[test]
    fn equal_neighbours_merge_and_other_collectives_keep_their_entries() {
        let folder = tempfile::tempdir().unwrap();
        let write = |collective, protocol| {
            let folder = Folder::open(folder.path(), collective).unwrap();
            let mut rules = rules(&folder.file_name("my ring"));
            rules[2].way.protocol = protocol;
            xml::read_config_file(&folder.write_config(&rules).unwrap()).unwrap()
        };
        write(Collective::ReduceScatter, Protocol::Ll);
        write(Collective::Reduce, Protocol::Simple);
        let entries = write(Collective::Reduce, Protocol::Direct);
        let terms = entries.iter().map(|entry| {
            let SizeRange { min, max } = entry.sizes;
            (
                entry.path.to_str().unwrap(),
                min,
                max.unwrap(),
                entry.is_direct,
            )
        });
        let expected = [
            ("reduce-my_ring.xml", 1024, 8192, false),
            ("reduce-my_ring.xml", 8193, 16384, true),
            ("reduce_scatter-my_ring.xml", 1024, 16384, false),
        ];
        assert_eq!(terms.collect::<Vec<_>>(), expected);
    }
}
