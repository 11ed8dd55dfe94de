//! The elastic example ends with the same model as one rank that nothing befalls.

#[path = "../../ignis-collective/examples/elastic.rs"]
mod example;
mod support;

#[test]
#[ignore = "a program that another test launches"]
fn trains() {
    example::main().unwrap();
}

#[test]
fn a_job_that_loses_and_replaces_a_rank_learns_the_same_line() {
    let [one, four] = ["-n 1", "-n 4 --keep-going"]
        .map(|options| support::ends_with(0, &mut support::launch(options, "trains")).out);
    let (_, rest) = one.split_once("finished on 1 ranks: y = ").unwrap();
    let line = rest.lines().next().unwrap();
    let (slope, intercept) = line.split_once(" x + ").unwrap();
    assert!((slope.parse::<f64>().unwrap() - 3.0).abs() < 1e-3, "{line}");
    assert!((intercept.parse::<f64>().unwrap() - 2.0).abs() < 1e-3, "{line}");
    assert!(four.contains("going on with 3 ranks"), "{four}");
    assert!(four.contains(&format!("finished on 4 ranks: y = {line}")), "{four}");
}
