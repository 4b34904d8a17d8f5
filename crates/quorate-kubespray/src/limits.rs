//! The most that an inventory may ask for. `docs/kubespray.md` states the same numbers.

pub const FILE_BYTES: u64 = 16 << 20;
pub const FOLDER_DEPTH: usize = 8;
pub const FOLDER_ENTRIES: usize = 50_000;
pub const HOSTS: usize = 20_000;
pub const HOST_PATTERN_BYTES: usize = 255;
pub const GROUPS: usize = 10_000;
pub const GROUP_DEPTH: usize = 32;
/// Memberships and host variables, with every range written out.
pub const ASSIGNMENTS: usize = 1_000_000;
/// Of lists and mappings.
pub const NESTING: usize = 64;
/// What the aliases of one file may copy. A value counts 1, and 1 more for each 64 bytes of text.
pub const ALIASED_VALUES: usize = 200_000;
/// In one YAML file, keys included.
pub const VALUES: usize = 500_000;
/// Different names of variables that Quorate has no setting for.
pub const OTHER_VARIABLES: usize = 20_000;
/// All that is read for the cluster and its hosts, with each value counted for each host that has it.
pub const SETTINGS_BYTES: usize = 64 << 20;
/// A longer value in an INI file is text, whatever it spells.
pub const LITERAL_BYTES: usize = 1 << 20;
pub const TEMPLATE_BYTES: usize = 16 << 10;
pub const TEMPLATE_OUTPUT_BYTES: usize = 1 << 20;
pub const EXPRESSION_TOKENS: usize = 400;
/// Variables that refer to variables.
pub const REFERENCE_DEPTH: usize = 32;
/// A step is one value handled, or 16 bytes of text.
pub const STEPS_PER_VARIABLE: usize = 500_000;
pub const STEPS: usize = 50_000_000;
