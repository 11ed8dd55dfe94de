//! The training example learns the same model on four ranks as on one.

#[path = "../../ignis-collective/examples/train.rs"]
mod example;
mod support;

#[test]
#[ignore = "a program that another test launches"]
fn trains() {
    example::main().unwrap();
}

/// The numbers on rank 0's lines that begin with `start`.
fn figures(output: &str, start: &str) -> Vec<f64> {
    let lines = output.lines().filter_map(|line| line.strip_prefix("[0] ")?.strip_prefix(start));
    lines
        .flat_map(|line| line.rsplit_once(": ").unwrap().1.split(' '))
        .map(|word| word.parse().unwrap())
        .collect()
}

#[test]
fn four_ranks_match_one() {
    let [one, four] =
        ["-n 1", "-n 4"].map(|ranks| support::ends_with(0, &mut support::launch(ranks, "trains")).out);
    let losses = figures(&four, "loss");
    assert!(losses[losses.len() - 1] < losses[0] / 10.0, "{four}");
    for start in ["loss", "predictions"] {
        let (alone, together) = (figures(&one, start), figures(&four, start));
        assert!(alone.len() == together.len() && alone.len() >= 4);
        // The ranks add the same gradients in another order.
        assert!(
            alone.iter().zip(together).all(|(alone, together)| (alone - together).abs() < 1e-4),
            "{one}{four}"
        );
    }
}
