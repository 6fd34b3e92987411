//! The files that a run reads, which neither the log nor a command's output may replace.

use std::fs;
use std::path::PathBuf;

use oxccl_algorithms::xml;

use super::{ScheduleSource, Settings};

impl Settings {
    /// The files that these settings name or come from. Some may not exist.
    #[doc(hidden)]
    pub fn inputs(&self) -> Vec<PathBuf> {
        let mut inputs = self.inputs.clone();
        for source in &self.schedules {
            match source {
                ScheduleSource::File(path) => inputs.push(path.clone()),
                ScheduleSource::Config(path) => {
                    // A pipe can be read only once, and the catalog will want to.
                    if let Some(Ok(config)) = path.is_file().then(|| xml::read_config_file(path)) {
                        inputs.extend(config.entries.iter().map(|entry| entry.file(path)));
                    }
                    inputs.push(path.clone());
                }
                ScheduleSource::Directory(path) => {
                    let files = fs::read_dir(path).into_iter().flatten().flatten();
                    inputs.extend(files.map(|file| file.path()));
                }
                _ => {}
            }
        }
        let plugins = (self.network_plugins.iter().flat_map(|list| list.split(',')))
            .chain(self.tuner_plugin.as_deref());
        // The loader looks for a bare name elsewhere. Writers know such a library by its content.
        let plugins = plugins.map(str::trim).filter(|name| name.contains('/'));
        inputs.extend(plugins.map(PathBuf::from).chain(self.nvrtc.clone()));
        inputs
    }

    /// Adds files that the program reads itself, such as those on its command line.
    #[doc(hidden)]
    pub fn add_inputs(&mut self, paths: impl IntoIterator<Item = PathBuf>) {
        self.inputs.extend(paths);
    }
}
