use std::os::unix::fs::{PermissionsExt, symlink};
use std::thread;

use oxccl::Collective;
use oxccl::algorithms::{Algorithm, Rank, Request, SizeRange};
use tempfile::tempdir;

use super::super::rules::tests::rules;
use super::*;

const GATHER: (Collective, usize, usize) = (Collective::AllGather, 2, 0);

fn ring((collective, ranks, root): (Collective, usize, usize), channels: u32) -> Schedule {
    let request = Request::new(collective, ranks as u32).with_root(Rank(root as u32));
    (Algorithm::Ring.generate(&request.with_channels(channels))).unwrap()
}

/// Ends a run for a collective, rank count and root, which a ring on `channels` has won as `name`.
fn tune(folder: &Path, kind: (Collective, usize, usize), name: &str, channels: u32) -> Published {
    let (mut case, scratch) = (rules("")[0].case, tempdir().unwrap());
    (case.operation, case.ranks, case.root) = (Operation::Collective(kind.0), kind.1, kind.2);
    let [kept, drafts] = [folder, scratch.path()].map(|it| Folder::open(it, &case).unwrap());
    let mut rules = rules(&drafts.add(name, &ring(kind, channels)).unwrap());
    rules[2].candidate.protocol = Protocol::Direct;
    kept.publish(&rules, &drafts).unwrap()
}

/// The entries of a config file, each of whose schedules must load.
fn listed(config: &Path) -> Vec<ConfigEntry> {
    let entries = xml::read_config_file(config).unwrap().entries;
    for entry in &entries {
        algorithms::load(&entry.file(config)).unwrap();
    }
    entries
}

#[test]
fn equal_neighbours_merge_and_a_run_replaces_only_its_own_kind() {
    let folder = tempdir().unwrap();
    for (kind, name) in [
        ((Collective::ReduceScatter, 2, 0), "ring"),
        ((Collective::Reduce, 2, 0), "tree"),
        ((Collective::Reduce, 2, 1), "ring"),
        ((Collective::Reduce, 20, 0), "ring"),
        ((Collective::Reduce, 2, 0), "my ring"),
        ((Collective::Reduce, 2, 0), "my ring"),
    ] {
        let published = tune(folder.path(), kind, name, 1);
        assert_eq!((published.renamed, published.foreign), (Vec::new(), 0));
    }
    let expected = [
        "reduce-20r-root0-ring.xml",
        "reduce-2r-root1-ring.xml",
        "reduce-2r-root0-my_ring.xml",
        "reduce_scatter-2r-ring.xml",
    ];
    let entries = listed(&folder.path().join(CONFIG));
    let terms = entries.iter().map(|entry| {
        let (SizeRange { min, max }, file) = (entry.sizes, entry.path.to_str().unwrap());
        (file, min, max.unwrap(), entry.is_direct)
    });
    let both = |file| [(file, 1024, 8192, false), (file, 8193, 16384, true)];
    assert_eq!(Vec::from_iter(terms), expected.map(both).concat());
    // With the config file, and the tree that it no longer lists.
    assert_eq!(fs::read_dir(&folder).unwrap().count(), expected.len() + 2);
}

#[test]
fn a_run_loses_nothing_that_the_user_wrote() {
    let folder = tempdir().unwrap();
    let at = |file: &str| folder.path().join(file);
    let plain = xml::write(&ring(GATHER, 1));
    let edited = format!("<!-- mine -->\n{plain}");
    let files = [("ring", &edited), ("mine", &plain), ("old", &plain)];
    let files = files.map(|(name, text)| (at(&format!("all_gather-2r-{name}.xml")), text));
    for (path, text) in &files {
        fs::write(path, text).unwrap();
    }
    let terms = r#"beside="1" minbytes="8" maxbytes="64" proto="LL" blocks="1""#;
    let above = format!(
        r#"<?xml version="1.0"?>
<msccl_algos owner="me">
  <!-- by hand -->
  <load path='all_gather-2r-mine.xml' beside='1'/>
  <load path="all_gather-2r-mine.xml" {terms} why="measured"/>
  <load path="all_gather-2r-ring.xml" {terms}/>
"#
    );
    let below = "  <!-- the end -->\n</msccl_algos>\n";
    let earlier =
        ["old", "gone"].map(|it| format!("  <load path=\"all_gather-2r-{it}.xml\" {terms}/>\n"));
    fs::write(at(CONFIG), above.clone() + &earlier.concat() + below).unwrap();
    fs::set_permissions(at(CONFIG), PermissionsExt::from_mode(0o640)).unwrap();

    let published = tune(folder.path(), GATHER, "ring", 2);
    let names = ["all_gather-2r-ring.xml", "all_gather-2r-ring-2.xml"].map(String::from);
    assert_eq!(
        (published.renamed, published.foreign),
        (vec![names.into()], 3)
    );
    let new = r#"  <load path="all_gather-2r-ring-2.xml" beside="1" minbytes="1024" maxbytes="8193" proto="LL" blocks="1"/>
  <load path="all_gather-2r-ring-2.xml" beside="1" minbytes="8193" maxbytes="16385" proto="Simple" direct="1" blocks="1"/>
"#;
    assert_eq!(fs::read_to_string(at(CONFIG)).unwrap(), above + new + below);
    let mode = at(CONFIG).metadata().unwrap().permissions().mode();
    assert_eq!(mode & 0o777, 0o640);
    for (path, text) in files {
        assert_eq!(&fs::read_to_string(path).unwrap(), text);
    }
}

#[test]
fn a_linked_config_file_stays_a_link_and_works_by_both_paths() {
    let [folder, elsewhere] = [(); 2].map(|()| tempdir().unwrap());
    let (link, real) = (
        folder.path().join(CONFIG),
        elsewhere.path().join("site.xml"),
    );
    symlink(&real, &link).unwrap();
    for channels in [1, 2] {
        assert_eq!(tune(folder.path(), GATHER, "ring", channels).foreign, 0);
        assert!(link.is_symlink());
        assert_eq!([&link, &real].map(|path| listed(path).len()), [2, 2]);
    }
}

#[test]
fn runs_that_end_together_keep_each_other_s_entries_and_files() {
    let folder = tempdir().unwrap();
    let config = folder.path().join(CONFIG);
    thread::scope(|scope| {
        for run in 0..8 {
            let (folder, config) = (folder.path(), &config);
            scope.spawn(move || {
                for channels in 1..=3 {
                    let kind = (Collective::AllGather, 2 + run / 2, 0);
                    tune(folder, kind, "ring", channels + run as u32 % 2);
                    assert!(!listed(config).is_empty());
                }
            });
        }
    });
    assert_eq!(listed(&config).len(), 4 * 2);
}

#[test]
fn a_run_waits_for_one_that_has_no_flock() {
    let folder = tempdir().unwrap();
    let [config, lock] = [CONFIG, ".config.xml.lock"].map(|name| folder.path().join(name));
    tune(folder.path(), (Collective::AllGather, 3, 0), "ring", 1);
    let theirs = fs::read_to_string(&config).unwrap();
    fs::write(&config, xml::write_config(&[])).unwrap();
    fs::write(&lock, "").unwrap();
    let refusal = ConfigLock::take(&config, Duration::ZERO).err().unwrap();
    assert!(refusal.to_string().contains(".config.xml.lock; remove it"));
    thread::scope(|scope| {
        scope.spawn(|| tune(folder.path(), GATHER, "ring", 1));
        thread::sleep(Duration::from_millis(200));
        assert_eq!(listed(&config).len(), 0);
        files::replace(&config, &theirs).unwrap();
        fs::remove_file(&lock).unwrap();
    });
    assert_eq!((listed(&config).len(), lock.exists()), (4, false));
}
