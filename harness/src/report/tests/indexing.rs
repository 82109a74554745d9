use super::*;
use crate::report::{index, rebuild_indexes, write_folder};

const FILES: [&str; 3] = ["bench/results/COMMUNITY.md", "docs/COMMUNITY_BENCHMARKS.md", "bench/results/community.csv"];

fn indexes(root: &Path) -> [String; 3] {
    FILES.map(|name| std::fs::read_to_string(root.join(name)).unwrap())
}

#[test]
fn the_indexes_hold_every_readable_folder_in_date_order() {
    let root = tempfile::tempdir().unwrap();
    let results = root.path().join("bench/results");
    let mut made = full_run();
    made.plan().arms[1].name = "=a|b,\"c\"".into();
    made.edit(|_, event| {
        if let Event::Ready { server, .. } = event {
            server.model = Model { name: Some("<script>".into()), synthetic: true, ..Model::default() };
        }
    });
    let ours = Folder::of(&made);
    ours.add_note("=SUM(A1)\nPull request: #12");
    save_original(&results.join("z (older)"));
    std::fs::rename(&ours.path, results.join("newer")).unwrap();
    save(&made.records, &results.join("broken"));
    write_folder(&results.join("broken")).unwrap();
    std::fs::write(results.join("broken/experiment.json"), "{").unwrap();

    let built = index::build(&results).unwrap();
    assert!(
        built.folders == 2 && built.broken.len() == 1 && built.broken[0].starts_with("broken: "),
        "{:?}",
        built.broken
    );
    let [list, history, csv] = indexes(root.path());
    let row = r#"| [newer](newer/) | 2026-01-02 | Example GPU | &lt;script&gt; (synthetic) | default, =a\|b,"c" | 879.7 | 30.0 | #12 |"#;
    assert!(list.contains(row) && list.contains("| Card A, Card B | m | 1 | 350.0 | – |"), "{list}");
    assert!(
        history.find("(../bench/results/z%20%28older%29/)").unwrap() < history.find("results/newer/").unwrap(),
        "{history}"
    );
    assert_eq!(csv.lines().count(), 1 + 2 + 2 * (4 * 3 + 2));
    let row = csv.lines().find(|line| line.contains(r#",true,"'=a|b,""c""",4K,prompt_tps,"#)).unwrap();
    assert!(row.contains(",1.207") && row.ends_with(",faster,,,,,close,#12,'=SUM(A1),"), "{row}");

    let typed = list.replace("| 200.0 | – | – |", "| 200.0 | – | #7 |");
    assert_ne!(typed, list);
    std::fs::write(root.path().join(FILES[0]), with_mark_and_crlf(&typed)).unwrap();
    index::build(&results).unwrap();
    let again = indexes(root.path());
    assert_eq!([&again[0], &again[1]], [&typed, &history]);
    assert_eq!(again[2].replace("#7", ""), csv);
}

#[test]
fn a_run_rebuilds_the_indexes_only_in_a_checkout() {
    let root = tempfile::tempdir().unwrap();
    let results = root.path().join("bench/results");
    std::fs::create_dir_all(&results).unwrap();
    rebuild_indexes(&results).unwrap();
    assert!(!root.path().join("docs").exists());
    std::fs::create_dir(root.path().join("harness")).unwrap();
    std::fs::write(root.path().join("harness/Cargo.toml"), "").unwrap();
    rebuild_indexes(&results).unwrap();
    assert!(indexes(root.path())[2].starts_with("date,folder,"));
}

#[test]
fn the_indexes_take_nothing_on_trust() {
    let root = tempfile::tempdir().unwrap();
    let (results, folder) = (root.path().join("bench/results"), Folder::of(&full_run()));
    save_original(&results.join("older"));
    let built = || {
        std::fs::rename(&folder.path, results.join("ours")).unwrap();
        let broken = index::build(&results).unwrap().broken;
        std::fs::rename(results.join("ours"), &folder.path).unwrap();
        (indexes(root.path()), broken)
    };
    let honest = built();
    for (name, text) in
        folder.files().into_iter().filter(|(name, _)| name.ends_with(".json") && name != EXPERIMENT_FILE)
    {
        folder.write(&name, &text.replace("faster", "slower").replace("close", "identical").replace("\": 8", "\": 9"));
    }
    assert_eq!(built(), honest);

    let inflated = original_file([349.0, 350.0, 360.0]).replace("\"median\": 350", "\"median\": 3500");
    std::fs::write(results.join("older/results-f16.json"), inflated).unwrap();
    let ([list, ..], broken) = built();
    assert!(!list.contains("[older]") && broken[0].contains("is 3500.0, but its rows give 350"), "{broken:?}");
}

#[test]
fn an_arm_that_crashed_is_marked_and_never_the_best() {
    let root = tempfile::tempdir().unwrap();
    let results = root.path().join("bench/results");
    let mut made = MadeUp::new("AB", &["4K"]).run(|boot, _, _| [100.0, 900.0][boot]);
    made.edit(|boot, event| {
        if let (1, Event::BootEnded { outcome, .. }) = (boot, event) {
            *outcome = Outcome::Crashed;
        }
    });
    save(&made.records, &results.join("one"));
    write_folder(&results.join("one")).unwrap();
    index::build(&results).unwrap();
    let [list, history, csv] = indexes(root.path());
    assert!(list.contains(" (crashed) |") && list.contains("| 1 | 100.0 |") && !list.contains("900"), "{list}");
    assert!(history.contains(" (crashed) | 1 | 900.0 |") && csv.contains("crashed or failed to load"), "{history}");
}
