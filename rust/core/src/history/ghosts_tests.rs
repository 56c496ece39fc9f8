use super::*;

fn ghosts() -> GhostCache {
    GhostCache::new(&Layout::dense(64, 1).unwrap())
}

/// One hash for each token. Two texts have equal hashes for as long as they agree.
fn chain(text: &str) -> Vec<BlockHash> {
    let hash = |end| {
        let mut hash = BlockHash::default();
        hash[..end].copy_from_slice(&text.as_bytes()[..end]);
        hash
    };
    (1..=text.len()).map(hash).collect()
}

/// Serves a request with nothing cached, and returns each segment's end and class.
fn serve(ghosts: &mut GhostCache, prompt: &str, answer: &str) -> Vec<(usize, Class)> {
    let hashes = chain(&format!("{prompt}{answer}"));
    let matches = ghosts.find(&hashes, prompt.len(), 0).unwrap();
    let segments = ghosts.classify(&matches, 0, prompt.len());
    ghosts.insert(&segments, hashes.len(), |it| &hashes[it]);
    segments.iter().map(|it| (it.end, it.class)).collect()
}

fn wait(ghosts: &mut GhostCache, num_ticks: usize) {
    (0..num_ticks).for_each(|_| ghosts.tick());
}

#[test]
fn a_continued_prompt_is_the_next_turn_and_a_branch_is_a_shared_start() {
    let mut ghosts = ghosts();
    let first = serve(&mut ghosts, "system:abcd", "12");
    assert_eq!(
        first,
        [(11, Class::own(0, 11, 0.0)), (usize::MAX, Class::ANSWER)]
    );
    assert_eq!(
        serve(&mut ghosts, "system:abcd12ef", "")[0],
        (15, Class::own(1, 2, 0.0))
    );
    let branch = serve(&mut ghosts, "system:wxyz", "");
    assert_eq!(
        branch[..2],
        [(7, Class::shared(2)), (11, Class::own(0, 4, 0.0))]
    );
}

#[test]
fn later_turns_are_classed_by_their_gaps() {
    for (gap, log_gap) in [(1, 1.0), (40, 5.0), (700, 9.0)] {
        let mut ghosts = ghosts();
        for prompt in ["abcd", "abcde"] {
            serve(&mut ghosts, prompt, "");
            wait(&mut ghosts, gap);
        }
        assert_eq!(
            serve(&mut ghosts, "abcdef", "")[0].1,
            Class::own(2, 1, log_gap)
        );
    }
}

#[test]
fn answers_count_as_reused_only_while_next_turns_repeat_them() {
    for (answer_in_next_turn, is_reused) in [("12", true), ("", false)] {
        let mut ghosts = ghosts();
        for number in 0..64_u8 {
            let prompt = format!("{}abcdefgh", char::from(b'0' + number));
            serve(&mut ghosts, &prompt, "12");
            serve(&mut ghosts, &format!("{prompt}{answer_in_next_turn}xy"), "");
        }
        assert_eq!(ghosts.are_answers_reused(), is_reused);
    }
}

#[test]
fn what_was_learned_fades_back_to_the_prior() {
    let (mut ghosts, class) = (ghosts(), Class::own(0, 4, 0.0));
    let prior = ghosts.hit_density().of(class, 8);
    for number in 0..64_u8 {
        let prompt = format!("{}abc", char::from(b'0' + number));
        serve(&mut ghosts, &prompt, "");
        wait(&mut ghosts, 8);
        serve(&mut ghosts, &prompt, "");
    }
    assert!(ghosts.hit_density().of(class, 8) > 10.0 * prior);
    for _ in 0..500 {
        wait(&mut ghosts, 32);
        ghosts.hit_density();
    }
    assert!(ghosts.hit_density().of(class, 8) < 2.0 * prior);
}

#[test]
fn the_horizon_is_the_age_of_the_oldest_entry_once_one_is_forgotten() {
    let mut ghosts = ghosts();
    for number in 0..ghosts.max_entries {
        serve(&mut ghosts, "", &number.to_string());
    }
    assert_eq!(ghosts.horizon(), u32::MAX);
    serve(&mut ghosts, "", "last");
    assert_eq!(ghosts.horizon() as usize, ghosts.max_entries - 1);
}
