//! A generated text. Its sentences have spelling, agreement and topics to learn, and enough chance in
//! them that the loss has a floor.

use samebits_core::Random;

const BYTES: usize = 1 << 20;

/// Nouns, the verbs that they do, and where they do them.
const TOPICS: [[&[&str]; 3]; 4] = [
    [
        &["otter", "heron", "trout", "beaver", "frog", "duck"],
        &["follow", "startle", "circle", "ignore", "join"],
        &["by the river", "in the reeds", "under the bridge", "at dawn"],
    ],
    [
        &["baker", "tailor", "sailor", "doctor", "painter", "farmer"],
        &["greet", "visit", "thank", "pay", "trust"],
        &["at the market", "in the square", "after lunch", "on the pier"],
    ],
    [
        &["comet", "planet", "moon", "star", "probe", "meteor"],
        &["orbit", "outshine", "pull", "eclipse", "near"],
        &["in the dark", "far from home", "once a year", "in silence"],
    ],
    [
        &["kernel", "thread", "buffer", "shader", "tensor", "driver"],
        &["feed", "block", "check", "call", "await"],
        &["bit for bit", "in order", "at run time", "without a lock"],
    ],
];
const ADJECTIVES: &[&str] =
    &["small", "old", "quick", "quiet", "bright", "heavy", "patient", "strange"];

/// A noun with its article, and whether it is plural.
fn phrase(random: &mut Random, nouns: &[&str]) -> (String, bool) {
    let is_plural = random.below(2) == 0;
    let article =
        random.pick(if is_plural { &["the", "some", "two"] } else { &["the", "one", "that"] });
    let adjective =
        if random.below(3) == 0 { format!("{} ", random.pick(ADJECTIVES)) } else { String::new() };
    (
        format!("{article} {adjective}{}{}", random.pick(nouns), if is_plural { "s" } else { "" }),
        is_plural,
    )
}

fn clause(random: &mut Random, [nouns, verbs, places]: [&[&str]; 3]) -> String {
    let ((subject, is_plural), (object, _)) = (phrase(random, nouns), phrase(random, nouns));
    let place =
        if random.below(2) == 0 { format!(" {}", random.pick(places)) } else { String::new() };
    format!("{subject} {}{} {object}{place}", random.pick(verbs), if is_plural { "" } else { "s" })
}

/// Saved runs name this text by its digest, so it never changes.
pub(super) fn generate() -> Vec<u8> {
    let (mut random, mut text) = (Random::new(0xC0_4B05), Vec::new());
    while text.len() < BYTES {
        let topic = random.pick(&TOPICS);
        for left in (0..2 + random.below(4)).rev() {
            let start = text.len();
            text.extend(clause(&mut random, topic).bytes());
            text[start].make_ascii_uppercase();
            if random.below(4) == 0 {
                text.extend(random.pick(&[", and ", ", but ", " while "]).bytes());
                text.extend(clause(&mut random, topic).bytes());
            }
            text.extend(if left == 0 { b".\n" } else { b". " });
        }
    }
    text
}
