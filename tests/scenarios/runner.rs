//! Runs the scenarios: two cells at a time, each on one node, in the order that needs the fewest
//! changes of configuration.

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitCode;
use std::sync::Mutex;
use std::time::Instant;

use gpuguard_lab::{CELLS, Cell, Cluster, Mode, Node, Setup, Site};
use lexopt::Arg::{Long, Value};
use lexopt::ValueExt;

pub const USAGE: &str = "options: [--full] [--cell NAME]... [--slurm PREFIX | --pbs PREFIX] [--keep] [--list] [PART OF A NAME]...";

#[derive(Clone)]
pub struct Scenario {
    name: &'static str,
    run: fn(&Node),
    modes: &'static [Mode],
    constrain_devices: &'static [bool],
    cluster: fn(Cell) -> Cluster,
    applies: fn(Cell) -> bool,
    is_quick: fn(Cell) -> bool,
    needs_two_nodes: bool,
    sites: &'static [Site],
    /// Whether it asks nothing that only one scheduler can give.
    is_neutral: bool,
}

#[macro_export]
macro_rules! scenario {
    ($run:ident) => {
        $crate::runner::Scenario::new(concat!(module_path!(), "::", stringify!($run)), $run)
    };
}

/// `make test` runs a quick scenario in one of its combinations of mode and `ConstrainDevices`,
/// and takes them in turn from scenario to scenario and from cell to cell.
/// `make test-full` runs every scenario in every combination that it names.
impl Scenario {
    pub fn new(path: &'static str, run: fn(&Node)) -> Self {
        Self {
            name: path.trim_start_matches("scenarios::"),
            run,
            modes: &[Mode::ForceCommand],
            constrain_devices: &[true],
            cluster: |_| Cluster::default(),
            applies: |_| true,
            is_quick: |_| true,
            needs_two_nodes: false,
            sites: &[Site::Plain],
            is_neutral: false,
        }
    }

    pub fn modes(self, modes: &'static [Mode]) -> Self {
        Self { modes, ..self }
    }

    pub fn both_modes(self) -> Self {
        self.modes(&[Mode::ForceCommand, Mode::Pam])
    }

    pub fn helper_alone(self) -> Self {
        self.modes(&[Mode::HelperAlone])
    }

    /// For what shows only where Slurm confines nothing.
    pub fn unconstrained(self) -> Self {
        Self { constrain_devices: &[false], ..self }
    }

    pub fn constrained_or_not(self) -> Self {
        Self { constrain_devices: &[false, true], ..self }
    }

    pub fn on(self, cluster: fn(Cell) -> Cluster) -> Self {
        Self { cluster, ..self }
    }

    /// For what the other cells' Slurm or kernel does not have.
    pub fn only(self, applies: fn(Cell) -> bool) -> Self {
        Self { applies, ..self }
    }

    pub fn full_only(self) -> Self {
        Self { is_quick: |_| false, ..self }
    }

    /// For what hardly depends on the cgroups. The two quick cells run side by side, so these
    /// scenarios are dealt out between them by length.
    pub fn quick_on_v1(self) -> Self {
        Self { is_quick: |cell| cell.v1, ..self }
    }

    pub fn quick_on_v2(self) -> Self {
        Self { is_quick: |cell| !cell.v1, ..self }
    }

    /// One of the main scenarios, which also run on the hard site and under SELinux.
    pub fn on_every_site(self) -> Self {
        Self { sites: &[Site::Plain, Site::Hard, Site::Selinux], ..self }
    }

    /// It runs on PBS too, where gpuguard picks the cards.
    pub fn neutral(self) -> Self {
        Self { is_neutral: true, ..self }
    }

    pub fn only_on(self, sites: &'static [Site]) -> Self {
        Self { sites, ..self }
    }

    /// The keys of the hard site come from a command, which only PAM mode serves.
    fn combinations(&self, cell: Cell) -> Vec<(Mode, bool)> {
        let serves =
            |mode: &&Mode| cell.site != Site::Hard || [Mode::Pam, Mode::Off].contains(mode);
        let each =
            |&mode| self.constrain_devices.iter().map(move |&constrained| (mode, constrained));
        let mut all: Vec<_> = self.modes.iter().filter(serves).flat_map(each).collect();
        if cell.site != Site::Plain {
            all.retain(|&(mode, constrained)| constrained && mode != Mode::HelperAlone);
        }
        all
    }

    pub fn two_nodes(self) -> Self {
        Self { needs_two_nodes: true, ..self }
    }
}

struct Run {
    label: String,
    run: fn(&Node),
    setup: Setup,
}

#[derive(Default)]
struct Options {
    full: bool,
    keep: bool,
    list: bool,
    cells: Vec<Cell>,
    filters: Vec<String>,
}

thread_local!(static PANIC: RefCell<String> = const { RefCell::new(String::new()) });

pub fn main(scenarios: &[Scenario]) -> ExitCode {
    let options = match parse_options() {
        Ok(options) => options,
        Err(error) => {
            eprintln!("{error}\n{USAGE}");
            return ExitCode::from(2);
        }
    };
    let plans = |two_nodes: bool| -> Vec<(Cell, Vec<Run>)> {
        let plans =
            options.cells.iter().map(|&cell| (cell, plan(scenarios, cell, two_nodes, &options)));
        plans.filter(|(_, runs)| !runs.is_empty()).collect()
    };
    let (mut singles, mut pairs) = (plans(false), plans(true));
    pairs.extend(singles.extract_if(.., |(cell, _)| cell.site == Site::Hard));
    if options.list {
        singles
            .iter()
            .chain(&pairs)
            .flat_map(|(_, runs)| runs)
            .for_each(|run| println!("{}", run.label));
        return ExitCode::SUCCESS;
    }
    singles.iter().chain(&pairs).for_each(|(cell, _)| cell.build_image());
    std::panic::set_hook(Box::new(|panic| {
        PANIC.with_borrow_mut(|text| *text += &format!("{panic}\n"))
    }));

    let total: usize = singles.iter().chain(&pairs).map(|(_, runs)| runs.len()).sum();
    let (queue, passed) = (Mutex::new(singles.iter()), Mutex::new(0));
    let work = || {
        while let Some((cell, runs)) = { queue.lock().unwrap().next() } {
            let count = run_all(runs, &|| Node::boot(*cell, options.keep));
            *passed.lock().unwrap() += count;
        }
    };
    std::thread::scope(|scope| drop([scope.spawn(work), scope.spawn(work)]));
    let boot_two = |cell: Cell| {
        if cell.site == Site::Hard { Node::boot(cell, options.keep) } else { Node::boot_pair(cell) }
    };
    let paired: usize = pairs.iter().map(|(cell, runs)| run_all(runs, &|| boot_two(*cell))).sum();

    let passed = passed.into_inner().unwrap() + paired;
    println!("{passed} passed, {} failed", total - passed);
    if passed == total && total > 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn parse_options() -> Result<Options, lexopt::Error> {
    let (mut options, mut parser) = (Options::default(), lexopt::Parser::from_env());
    let (mut own_slurm, mut pbs, mut names) = (None, None, Vec::new());
    while let Some(argument) = parser.next()? {
        match argument {
            Long("full") => options.full = true,
            Long("keep") => options.keep = true,
            Long("list") => options.list = true,
            Long("cell") => names.push(parser.value()?.string()?),
            Long("pbs") => pbs = Some(parser.value()?),
            Long("slurm") => own_slurm = Some(parser.value()?),
            Value(filter) => options.filters.push(filter.string()?),
            other => return Err(other.unexpected()),
        }
    }
    if let Some(prefix) = pbs {
        options.cells = Cell::with_pbs(prefix.as_ref())?.into();
        options.cells.retain(|cell| names.is_empty() || names.iter().any(|name| name == cell.name));
        return Ok(Options { full: true, ..options });
    }
    options.cells = names.iter().map(|name| Cell::named(name)).collect::<Result<_, _>>()?;
    if options.cells.is_empty() {
        options.cells = match own_slurm {
            Some(_) => Cell::like_the_host(),
            None => CELLS[..if options.full { CELLS.len() } else { 3 }].to_vec(),
        };
    }
    if let Some(prefix) = own_slurm {
        if options.cells.is_empty() {
            return Err("no cell has this machine's Debian release, so name one on which that build runs, with --cell".into());
        }
        options.cells = options
            .cells
            .iter()
            .map(|cell| cell.with_slurm(prefix.as_ref()))
            .collect::<Result<_, _>>()?;
    }
    Ok(options)
}

fn plan(scenarios: &[Scenario], cell: Cell, two_nodes: bool, options: &Options) -> Vec<Run> {
    let mut runs = Vec::new();
    let applies = |scenario: &Scenario| {
        scenario.needs_two_nodes == two_nodes
            && (scenario.sites.contains(&cell.site)
                || scenario.is_neutral && cell.pbs.is_some() && !cell.v1)
            && (scenario.applies)(cell)
    };
    for (turn, scenario) in scenarios.iter().enumerate().filter(|(_, scenario)| applies(scenario)) {
        let is_quick = match cell.site {
            // With one cell for a site's own Slurm, it has the other's share too.
            Site::Plain if cell.own_slurm.is_some() && options.cells.len() == 1 => {
                CELLS[..2].iter().any(|&cell| (scenario.is_quick)(cell))
            }
            // A pair of nodes has the machine to itself, so the quick run boots only one.
            Site::Plain => (scenario.is_quick)(cell) && !(two_nodes && cell.v1),
            Site::Hard | Site::Selinux | Site::Pbs => {
                (scenario.is_quick)(cell) && !scenario.sites.contains(&Site::Plain)
            }
        };
        let all = scenario.combinations(cell);
        for (position, &(mode, constrain_devices)) in all.iter().enumerate() {
            let constrained = if constrain_devices { "yes" } else { "no" };
            let label = format!(
                "{} {} [{mode:?}, ConstrainDevices={constrained}]",
                cell.name, scenario.name
            );
            // The two cells go from opposite ends, and so differ in both.
            let from_this_end = if cell.v1 { all.len() - 1 - position } else { position };
            let has_its_turn = options.full || from_this_end == turn % all.len();
            let is_wanted = match options.filters.is_empty() {
                true => options.full || is_quick,
                false => options.filters.iter().any(|filter| label.contains(filter)),
            };
            let setup =
                Setup { cluster: Cluster { constrain_devices, ..(scenario.cluster)(cell) }, mode };
            runs.extend((is_wanted && has_its_turn).then_some(Run {
                label,
                run: scenario.run,
                setup,
            }));
        }
    }
    runs.sort_by_cached_key(|Run { setup, .. }| {
        let is_unusual =
            Cluster { constrain_devices: true, ..setup.cluster.clone() } != Cluster::default();
        (
            is_unusual.then(|| format!("{:?}", setup.cluster)),
            setup.mode,
            setup.cluster.constrain_devices,
        )
    });
    runs
}

/// Gives the number that passed. A node that cannot be tidied is replaced.
fn run_all(runs: &[Run], boot: &dyn Fn() -> Node) -> usize {
    let attempt = |work: &dyn Fn()| catch_unwind(AssertUnwindSafe(work)).is_ok();
    let (mut node, mut passed) = (None, 0);
    for Run { label, run, setup } in runs {
        if node.is_none() {
            println!("booting  {}", label.split(' ').next().unwrap());
            node = catch_unwind(AssertUnwindSafe(boot)).ok();
        }
        let Some(current) = &node else {
            println!("FAILED   {label}, and all after it\n{}", PANIC.take());
            break;
        };
        let started = Instant::now();
        let is_set_up = attempt(&|| current.set_up(setup));
        let has_run = is_set_up && attempt(&|| run(current));
        let logs = if has_run { String::new() } else { current.logs() };
        let is_tidy = is_set_up && attempt(&|| current.tidy());
        if has_run && is_tidy {
            passed += 1;
            println!("ok       {label} {}s", started.elapsed().as_secs());
        } else {
            println!("FAILED   {label}\n{}{logs}", PANIC.take());
        }
        if !is_tidy {
            node = None;
        }
    }
    passed
}
