//! NCCL's configuration files, which hold `NAME=value` lines.

use std::collections::HashMap;
use std::path::Path;
use std::{fs, io};

use super::variables::Variables;

/// The environment's variables, and those of the files where it sets none.
pub(super) fn with_environment() -> Variables {
    let mut set = Variables::new(std::env::vars_os());
    let user_file = dirs::home_dir().map(|home| home.join(".nccl.conf"));
    add_files(&mut set, user_file.as_deref(), "/etc/nccl.conf".as_ref());
    set
}

/// Adds what the files set and is not set yet. `NCCL_CONF_FILE` replaces the user's file.
fn add_files(set: &mut Variables, user: Option<&Path>, system: &Path) {
    let named = set.path("NCCL_CONF_FILE");
    let all = [named.as_deref(), user, Some(system)].into_iter().flatten();
    set.files.extend(all.map(Path::to_owned));
    for path in named.as_deref().or(user).into_iter().chain([system]) {
        match fs::read(path) {
            Ok(bytes) => add_lines(set, path, &String::from_utf8_lossy(&bytes)),
            Err(cause) if named.as_deref() == Some(path) => set.warn(format_args!(
                "NCCL_CONF_FILE={}: {cause}; using the environment and {} alone",
                path.display(),
                system.display()
            )),
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => {}
            Err(cause) => set.warn(format_args!("{} is skipped: {cause}", path.display())),
        }
    }
}

fn add_lines(set: &mut Variables, path: &Path, text: &str) {
    let path = path.display();
    let (mut skipped, mut in_force) = (Vec::new(), HashMap::new());
    let lines = text.trim_start_matches('\u{feff}').lines();
    for (number, line) in (1..).zip(lines.flat_map(|line| line.split('\r'))) {
        if line.trim().is_empty() || line.trim_start().starts_with('#') {
            continue;
        }
        let Some((name, value)) = assignment(line) else {
            skipped.push(number);
            continue;
        };
        let is_new = set.add(name, value);
        if is_new {
            in_force.insert(name, (number, value));
        }
        // Other names can hold secrets, and NCCL does not read them.
        let is_misread = name.starts_with("NCCL_") && line != format!("{name}={value}");
        match in_force.get(name) {
            Some(_) if is_new && is_misread => set.warn(format_args!(
                "{path}, line {number}: NCCL would keep the spaces, quotes or comment; using {name}={value}"
            )),
            Some(&(first, used)) if used != value => set.warn(format_args!(
                "{path}, line {number}: {name} is set again; using line {first}"
            )),
            _ => {}
        }
    }
    if let [first, rest @ ..] = &skipped[..] {
        let others = match rest.len() {
            0 => String::new(),
            count => format!(" and {count} more"),
        };
        set.warn(format_args!(
            "{path}, line {first}{others}: expected NAME=value in UTF-8, with no `export`; using the other lines"
        ));
    }
}

/// A line's name and value, without the spaces, quotes and comment that a shell would drop.
fn assignment(line: &str) -> Option<(&str, &str)> {
    let (name, value) = line.split_once('=')?;
    let name = name.trim();
    let is_name = !name.is_empty() && (name.chars()).all(|it| it.is_alphanumeric() || it == '_');
    let unquote = |quote| {
        let (inside, rest) = value.trim_start().strip_prefix(quote)?.split_once(quote)?;
        without_comment(rest).is_empty().then_some(inside)
    };
    let quoted = ['"', '\''].into_iter().find_map(unquote);
    is_name.then(|| (name, quoted.unwrap_or(without_comment(value))))
}

fn without_comment(text: &str) -> &str {
    let start = [" #", "\t#"].into_iter().filter_map(|mark| text.find(mark));
    text[..start.min().unwrap_or(text.len())].trim()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_environment_beats_the_user_file_which_beats_the_system_file() {
        let dir = tempfile::tempdir().unwrap();
        let [user, system, named] = ["user", "system", "named"].map(|name| dir.path().join(name));
        fs::write(&user, "# C=comment\nA=user\n\nB=user\nD=user\n").unwrap();
        fs::write(&system, "C=system\nA=system\nB=system\n").unwrap();
        fs::write(&named, "C=named").unwrap();
        let values = |conf_file: &Path, warnings| {
            let pairs = [("A", "env".as_ref()), ("D", "".as_ref())];
            let mut set = Variables::new(pairs.into_iter().chain([("NCCL_CONF_FILE", conf_file)]));
            add_files(&mut set, Some(&user), &system);
            let values = ["A", "B", "C", "D"].map(|name| set.text(name).unwrap_or_default());
            assert_eq!(set.warnings.len(), warnings);
            values
        };
        assert_eq!(values("".as_ref(), 0), ["env", "user", "system", ""]);
        assert_eq!(values(&named, 0), ["env", "system", "named", ""]);
        for unreadable in [dir.path(), &dir.path().join("absent")] {
            assert_eq!(values(unreadable, 1), ["env", "system", "system", ""]);
        }
    }

    #[test]
    fn a_file_as_people_type_it_gives_the_clean_value_or_a_warning() {
        let dir = tempfile::tempdir().unwrap();
        let (file, absent) = (dir.path().join("nccl.conf"), dir.path().join("absent"));
        let (clean, tidied) = (Some("=a#1"), "using NCCL_X==a#1");
        let cases: [(&[u8], _, _); 12] = [
            (b"\xef\xbb\xbfNCCL_X==a#1\r\n\r\n", clean, ""),
            (b"  # caf\xe9\rNCCL_X==a#1\r", clean, ""),
            (b"NCCL_X==a#1\nNCCL_X==a#1", clean, ""),
            (b"OXCCL_JOB_TOKEN = secret\nNCCL_X==a#1", clean, ""),
            (b"\tNCCL_X = =a#1 ", clean, tidied),
            (b"NCCL_X=\"=a#1\"", clean, tidied),
            (b"NCCL_X='=a#1'  # it's fast", clean, tidied),
            (b"NCCL_X==a#1\t# fast", clean, tidied),
            (b"NCCL_X==a#1\nNCCL_X=b", clean, "again; using line 1"),
            (b"\nexport NCCL_X=a", None, "line 2: expected NAME=value"),
            (b"NCCL_X: a\nNCCL_X a", None, "line 1 and 1 more"),
            (b"\xff\xfeX\0=\0a\0", None, "UTF-8"),
        ];
        for (bytes, value, words) in cases {
            fs::write(&file, bytes).unwrap();
            let mut set = Variables::default();
            add_files(&mut set, Some(&file), &absent);
            assert_eq!(set.text("NCCL_X").as_deref(), value, "{bytes:?}");
            let warnings = set.warnings;
            assert_eq!(warnings.len(), usize::from(!words.is_empty()));
            assert!(warnings.concat().contains(words), "{warnings:?}");
        }
    }
}
