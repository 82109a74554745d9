use clap::{Args, FromArgMatches};

use super::*;
use crate::record::{Cell, CellKind, Plan};

fn parse<T: Args + FromArgMatches>(line: &str) -> T {
    let command = T::augment_args(clap::Command::new("test").no_binary_name(true));
    T::from_arg_matches(&command.try_get_matches_from(shlex::split(line).unwrap()).unwrap()).unwrap()
}

fn settled(mut setup: Setup, limit: u32) -> Plan {
    setup.settle(Some("cached.gguf"), Some(limit));
    setup.plan
}

fn names(plan: &Plan) -> (Vec<&str>, Vec<&str>) {
    (plan.arms.iter().map(|arm| &*arm.name).collect(), plan.cells.iter().map(|cell| &*cell.name).collect())
}

#[test]
fn the_long_suite_in_two_arms() {
    let plan = settled(suite(&parse("--long --arms default,f16 --model m")).unwrap(), 131_072);
    assert_eq!(names(&plan), (vec!["default", "f16"], vec!["chat", "4K", "16K", "32K", "agent"]));
    assert_eq!((plan.schedule.len(), plan.runs, plan.parity.is_some()), (6, 1, true));
    assert_eq!(plan.arms[1].env["STRATA_HIP_PROMPT_F16"], "1");
    assert_eq!(plan.arms[1].command.join(" "), "strata serve --port {port} --model m --max-context 33280");
}

#[test]
fn the_image_cell_gets_room_for_its_picture_and_yields_its_name_to_a_suites_own() {
    let planned = |text: &str, flags: &str| {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        suite(&parse(&format!("--suite '{}' {flags}", file.path().display()))).map(|setup| settled(setup, 131_072))
    };
    let plan = planned("[image]\npictures = 2\nwidth = '2K'\nheight = 1000", "").unwrap();
    assert_eq!(plan.cells[0].kind, CellKind::Image { pictures: 2, width: 2048, height: 1000 });
    assert_eq!(plan.max_context, Some(2560));
    let own = "[[cell]]\nname = 'image'\nprompts = ['Hi']\n";
    for flags in ["", "--cells image"] {
        assert!(matches!(planned(own, flags).unwrap().cells[..], [Cell { kind: CellKind::Own { .. }, .. }]));
    }
    assert_eq!(planned(&format!("{own}[image]"), "").unwrap_err().to_string(), "the cell image is named twice");
}

#[test]
fn boots_runs_and_probes_have_their_defaults() {
    let shape = |line: &str| {
        let plan = suite(&parse(line)).unwrap().plan;
        (plan.schedule.len(), plan.runs, plan.parity.is_some())
    };
    assert_eq!(shape(""), (1, 3, false));
    assert_eq!(shape("--quick --arms default,f16"), (4, 1, false));
    assert_eq!(shape("--quick --arms default,f16 --fail-on parity"), (4, 1, true));
    assert_eq!(shape("--arms default,f16 --until-decided --no-parity"), (24, 1, false));
}

#[test]
fn a_sweep_puts_its_baseline_first() {
    let line = "--set prefill=4096,7168,8192,10240,12288 --baseline 8192 --cells 4k,16K,32K,60K -- --kv int8";
    let plan = settled(sweep(&parse(line)).unwrap(), 262_144);
    assert_eq!(names(&plan), (vec!["8192", "4096", "7168", "10240", "12288"], vec!["4K", "16K", "32K", "60K"]));
    assert_eq!(plan.arms[1].flags, ["--kv", "int8", "--prefill", "4096"]);
    assert_eq!((plan.schedule.len(), plan.max_context), (10, Some(61_952)));
}

#[test]
fn an_arms_leading_assignments_are_its_environment() {
    let plan = suite(&parse("--arms f16 --arm 'a|b=X=1 Y=\"two words\" --kv int8 Z=3'")).unwrap().plan;
    let arm = &plan.arms[1];
    assert_eq!((&*arm.name, &*arm.env["Y"], arm.flags.join(" ")), ("a|b", "two words", "--kv int8 Z=3".into()));
}

#[test]
fn the_context_makes_room_for_a_layout_control_within_the_models_limit_unless_it_is_given() {
    let context = |flags: &str, limit| {
        let line = format!("--arms unequal,equal --cells 22588,26637 --control layout -- {flags}");
        settled(suite(&parse(&line)).unwrap(), limit).max_context
    };
    assert_eq!(context("--prefill auto:32768", 262_144), Some(65_792));
    assert_eq!(context("--prefill auto:32768", 40_000), Some(40_000));
    assert_eq!(context("--max-context=50000", 262_144), None);
}

#[test]
fn parity_takes_cells_as_lengths_to_probe() {
    let plan = parity(&parse("--arms default,f16 --cells 4095,8K")).unwrap().plan;
    assert_eq!((plan.cells.len(), plan.parity.unwrap().cell_tokens), (0, vec![4095, 8192]));
}

#[test]
fn an_address_may_end_in_a_route() {
    for url in ["localhost:8080", "http://localhost:8080/v1/", "http://localhost:8080/v1/chat/completions"] {
        let plan = suite(&parse(&format!("--url {url}"))).unwrap().plan;
        assert_eq!(plan.arms[0].url.as_deref(), Some("http://localhost:8080"));
    }
}

#[test]
#[cfg(unix)]
fn one_side_of_two_builds_gets_flags_and_variables_of_its_own() {
    let sides = "--binary-a sh --binary-b sh --arm 'b=X=1 --spec 1'";
    let served = abba(&parse(&format!("{sides} -- --kv int8"))).unwrap();
    let timed = kernel(&parse(&format!("{sides} -- --kv int8"))).unwrap();
    for Setup { launchers, .. } in [served, timed] {
        let [a, b] = [0, 1].map(|side| launchers[side].words.join(" "));
        assert!(a.ends_with("--kv int8") && b.ends_with("--kv int8 --spec 1"), "{a}; {b}");
        assert_eq!([0, 1].map(|side| launchers[side].env.contains_key("X")), [false, true]);
    }
}

#[test]
fn a_model_in_an_arms_variable_is_the_one_that_it_serves() {
    let setup = sweep(&parse("--set STRATA_MODEL=q8.gguf,q4.gguf")).unwrap();
    assert_eq!([0, 1].map(|arm| setup.launchers[arm].own_model()), [Some("q8.gguf"), Some("q4.gguf")]);
}

#[test]
fn a_sweep_takes_lengths_and_flags_of_one_dash() {
    let plan = sweep(&parse("--set -ub=1K,2k,300 --baseline 2048")).unwrap().plan;
    assert_eq!((names(&plan).0, plan.arms[1].flags.join(" ")), (vec!["2048", "1024", "300"], "-ub 1024".into()));
    assert_eq!(sweep(&parse("--set --prefill=auto:4K,auto")).unwrap().plan.arms[0].flags, ["--prefill", "auto:4096"]);
}

#[test]
#[cfg(unix)]
fn every_way_of_naming_arms_works_in_every_subcommand() {
    let builds = "--binary old=sh --binary mid=sh --binary new=sh --arm 'new=--spec 1'";
    let planners: [fn(&str) -> anyhow::Result<Setup>; 5] = [
        |line| suite(&parse(line)),
        |line| abba(&parse(line)),
        |line| parity(&parse(line)),
        |line| kernel(&parse(line)),
        |line| tune(&parse(line)),
    ];
    for planner in planners {
        let plan = planner(builds).unwrap().plan;
        assert!(
            names(&plan).0 == ["old", "mid", "new"] && plan.arms[2].flags.ends_with(&["--spec".into(), "1".into()])
        );
        assert_eq!(names(&planner("--arms fused --arm 'mine=X=1'").unwrap().plan).0, ["fused", "mine"]);
        let both = planner("--binary a=sh --binary b=sh --arms default,f16").unwrap().plan;
        assert_eq!(names(&both).0, ["a-default", "a-f16", "b-default", "b-f16"]);
        assert!(planner("--binary a=sh --binary b=sh --arm 'B=--spec 1'").is_err());
    }
    let swept = sweep(&parse("--set spec=1,2 --binary old=sh --binary new=sh")).unwrap().plan;
    assert_eq!(names(&swept).0, ["old-1", "old-2", "new-1", "new-2"]);
}

#[test]
fn tune_tries_every_combination_against_the_engine_as_it_comes() {
    let plan = tune(&parse("--set prefill=1K,2K --set X=a,b")).unwrap().plan;
    let arms = vec!["default", "prefill=1024,X=a", "prefill=1024,X=b", "prefill=2048,X=a", "prefill=2048,X=b"];
    assert_eq!(names(&plan), (arms, vec!["chat", "4K"]));
    for arm in tune(&parse("")).unwrap().plan.arms {
        strata_engine::settings::Settings::parse(&arm.flags.iter().map(String::as_str).collect::<Vec<_>>()).unwrap();
    }
}
