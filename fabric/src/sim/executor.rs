//! Runs tasks in a seeded order, and moves the clock when none can run.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};

use super::batch::Target;
use super::link::Link;
use super::network::{Fuse, ServerId};
use super::pace::{Pace, chance};
use super::world::{Event, ProcessState, World};
use crate::BoxFuture;

/// The number of the future that [`Simulation::run`] was given.
const MAIN: u32 = u32::MAX;

type ReadyList = Arc<Mutex<Vec<u32>>>;

#[derive(Default)]
pub(super) struct Task {
    /// Empty while the task is being polled, and once it has ended.
    body: Option<(BoxFuture<()>, Waker)>,
    alarm: Option<Arc<Alarm>>,
    process: usize,
}

/// Puts a task on the ready list, once.
struct Alarm {
    task: u32,
    listed: AtomicBool,
    ready: ReadyList,
}

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if !self.listed.swap(true, Relaxed) {
            self.ready.lock().push(self.task);
        }
    }
}

/// Why a run could not finish.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Stuck {
    /// Nothing can run, and nothing is due.
    #[error("deadlock: every task waits for something that will never happen")]
    Deadlock,
    /// The run took all the steps that it was allowed.
    #[error("livelock: still running after {0} steps")]
    Livelock(u64),
}

/// A simulated world. Dropping it drops every task.
pub struct Simulation {
    sim: Sim,
}

impl Simulation {
    /// An empty world at time zero, in which `seed` settles every choice.
    pub fn new(seed: u64, pace: Pace) -> Self {
        let world = Arc::new(Mutex::new(World::new(seed, pace)));
        Self { sim: Sim { world, ready: ReadyList::default() } }
    }

    /// A handle that tasks can keep.
    pub fn handle(&self) -> Sim {
        self.sim.clone()
    }

    /// Runs the world until `main` completes. A step is one poll or one event.
    pub fn run<T>(&self, max_steps: u64, main: impl Future<Output = T>) -> Result<T, Stuck> {
        let mut main = pin!(main);
        let alarm = self.sim.alarm(MAIN);
        let waker = Waker::from(alarm.clone());
        for _ in 0..max_steps {
            let mut world = self.sim.world();
            if world.unburied {
                self.bury(world);
            } else if let Some(task) = self.pick_ready(&mut world) {
                if task != MAIN {
                    self.offer(world, task);
                    continue;
                }
                drop(world);
                alarm.listed.store(false, Relaxed);
                if let Poll::Ready(output) = main.as_mut().poll(&mut Context::from_waker(&waker)) {
                    return Ok(output);
                }
            } else {
                match world.next_event().ok_or(Stuck::Deadlock)? {
                    Event::Timer(slot) => {
                        world.release_timer(slot).into_iter().for_each(Waker::wake)
                    }
                    Event::Resume(task) => self.poll(world, task),
                    Event::Land(flight) => world.land(flight),
                    Event::Complete(flight) => world.complete(flight),
                    Event::Notice(link) => world.close(link),
                }
            }
        }
        Err(Stuck::Livelock(max_steps))
    }

    fn pick_ready(&self, world: &mut World) -> Option<u32> {
        let mut ready = self.sim.ready.lock();
        match ready.len() {
            0 | 1 => ready.pop(),
            len => Some(ready.swap_remove(world.rng.usize(..len))),
        }
    }

    /// Polls a task now, unless it stalls first.
    fn offer(&self, mut world: MutexGuard<'_, World>, task: u32) {
        if let Pace::Chaos(chaos) = world.pace
            && chance(&mut world.rng, chaos.stall)
        {
            let stall_ns = chaos.stall_ns(&mut world.rng);
            return world.schedule(stall_ns, Event::Resume(task));
        }
        self.poll(world, task);
    }

    fn poll(&self, mut world: MutexGuard<'_, World>, task: u32) {
        let paused_until_ns = world.processes[world.tasks[task].process].paused_until_ns;
        if let Some(left_ns @ 1..) = paused_until_ns.checked_sub(world.now_ns) {
            return world.schedule(left_ns, Event::Resume(task));
        }
        let Some((mut future, waker)) = world.tasks[task].body.take() else { return };
        if let Some(alarm) = &world.tasks[task].alarm {
            alarm.listed.store(false, Relaxed);
        }
        world.note(task.into());
        drop(world);
        if future.as_mut().poll(&mut Context::from_waker(&waker)).is_pending() {
            self.sim.world().tasks[task].body = Some((future, waker));
        } else {
            self.sim.world().tasks.release(task);
        }
    }

    /// Drops the tasks of dead processes. Their links are closed, so no destructor reaches a server.
    fn bury(&self, mut world: MutexGuard<'_, World>) {
        world.unburied = false;
        let mut bodies = Vec::new();
        for task in world.tasks.numbers() {
            if world.processes[world.tasks[task].process].dead {
                bodies.extend(world.tasks[task].body.take());
            }
        }
        drop(world);
    }
}

impl Drop for Simulation {
    fn drop(&mut self) {
        let mut world = self.sim.world();
        (0..world.processes.len()).for_each(|process| world.kill(process));
        // A task's destructor may spawn another.
        while world.unburied {
            self.bury(world);
            world = self.sim.world();
        }
    }
}

/// A handle on a [`Simulation`].
#[derive(Clone)]
pub struct Sim {
    world: Arc<Mutex<World>>,
    ready: ReadyList,
}

impl Sim {
    pub(super) fn world(&self) -> MutexGuard<'_, World> {
        self.world.lock()
    }

    fn alarm(&self, task: u32) -> Arc<Alarm> {
        let listed = AtomicBool::new(false);
        let alarm = Arc::new(Alarm { task, listed, ready: self.ready.clone() });
        alarm.wake_by_ref();
        alarm
    }

    /// The virtual time since the world began.
    pub fn now(&self) -> Duration {
        Duration::from_nanos(self.world().now_ns)
    }

    /// Completes when `duration` of virtual time has passed.
    pub fn sleep(&self, duration: Duration) -> impl Future<Output = ()> + Send + Unpin + use<> {
        let after_ns = u64::try_from(duration.as_nanos()).unwrap_or(u64::MAX);
        let mut world = self.world();
        let slot = world.timers.claim();
        world.schedule(after_ns, Event::Timer(slot));
        Sleep { world: self.world.clone(), slot }
    }

    /// The time that one message takes to cross the network, stalls included.
    pub fn hop(&self) -> Duration {
        Duration::from_nanos(self.world().hop_ns())
    }

    /// A number drawn from the seed.
    pub fn random(&self) -> u64 {
        self.world().rng.u64(..)
    }

    /// Changes how long things take from now on.
    pub fn set_pace(&self, pace: Pace) {
        self.world().pace = pace;
    }

    /// A hash of every step so far: equal for two runs of one seed.
    pub fn trace(&self) -> u64 {
        self.world().trace
    }

    /// Starts a process with no tasks.
    pub fn process(&self) -> Process {
        let mut world = self.world();
        world.processes.push(ProcessState::default());
        Process { sim: self.clone(), number: world.processes.len() - 1 }
    }

    /// Puts `target` on the network.
    pub fn server(&self, target: Target) -> ServerId {
        self.world().add_server(target)
    }
}

struct Sleep {
    world: Arc<Mutex<World>>,
    slot: u32,
}

impl Future for Sleep {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let timer = &mut self.world.lock().timers[self.slot];
        if timer.half_released {
            return Poll::Ready(());
        }
        timer.waker = Some(cx.waker().clone());
        Poll::Pending
    }
}

impl Drop for Sleep {
    fn drop(&mut self) {
        self.world.lock().release_timer(self.slot);
    }
}

/// Tasks and links that pause and die together.
#[derive(Clone)]
pub struct Process {
    sim: Sim,
    number: usize,
}

impl Process {
    /// Runs `future` until it ends or the process dies.
    pub fn spawn(&self, future: BoxFuture<()>) {
        let mut world = self.sim.world();
        let task = world.tasks.claim();
        let alarm = self.sim.alarm(task);
        let body = Some((future, Waker::from(alarm.clone())));
        world.tasks[task] = Task { body, alarm: Some(alarm), process: self.number };
        world.unburied |= world.processes[self.number].dead;
    }

    /// Opens a path to a server's memory.
    pub fn link(&self, server: ServerId) -> Link {
        let number = self.sim.world().add_link(self.number, server);
        Link::new(self.sim.clone(), number)
    }

    /// Keeps every task from running for `duration`. What they have posted goes on landing.
    pub fn pause(&self, duration: Duration) {
        let mut world = self.sim.world();
        world.processes[self.number].paused_until_ns = world.now_ns + duration.as_nanos() as u64;
    }

    /// Lights a fuse in place of any other, or with `None` puts it out.
    pub fn set_fuse(&self, fuse: Option<Fuse>) {
        self.sim.world().processes[self.number].fuse = fuse;
    }

    /// Closes the process's links and drops its tasks.
    pub fn kill(&self) {
        self.sim.world().kill(self.number);
    }

    /// Whether it has been killed, by [`kill`](Self::kill) or by a fuse.
    pub fn is_dead(&self) -> bool {
        self.sim.world().processes[self.number].dead
    }
}
