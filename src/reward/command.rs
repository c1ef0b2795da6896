//! A reward from another program, which is spoken to on pipes.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sysinfo::{Pid, Process, ProcessesToUpdate, System};

use super::function::{Completion, Reward};
use crate::error::{Error, Result, error};

/// No number is longer.
const LINE_BYTES: u64 = 1024;
/// For a program to end by itself.
const GRACE: Duration = Duration::from_secs(2);

impl Reward {
    /// Starts the program now, once. For each completion it reads one line of JSON, with the row's
    /// columns and `completion`, and must print one number on a line within the `timeout`. A column
    /// of that name comes as `expected_completion`. The program's input ends when the reward is dropped.
    pub fn command(mut command: Command, timeout: Duration) -> Result<Self> {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).env("PYTHONUNBUFFERED", "1");
        // Ctrl-C is then for the trainer alone, which may need more rewards before it can stop.
        #[cfg(unix)]
        std::os::unix::process::CommandExt::process_group(&mut command, 0);
        let mut child = command.spawn().map_err(|cause| {
            error!(
                Config,
                "cannot start the reward command `{}`: {cause}",
                command.get_program().display()
            )
        })?;
        let (mut input, output) = child.stdin.take().zip(child.stdout.take()).expect("two pipes");
        let ((requests, unwritten), (read, answers)) =
            (mpsc::channel::<String>(), mpsc::sync_channel(1));
        // Either pipe may block for ever, so each has a thread.
        thread::spawn(move || {
            unwritten.iter().try_for_each(|line| input.write_all(line.as_bytes()))
        });
        thread::spawn(move || {
            let (mut output, mut line) = (BufReader::new(output), Vec::new());
            while output
                .by_ref()
                .take(LINE_BYTES)
                .read_until(b'\n', &mut line)
                .is_ok_and(|len| len > 0)
                && read.send(String::from_utf8_lossy(&line).trim().to_owned()).is_ok()
            {
                line.clear();
            }
        });
        let program = Mutex::new(Program {
            child,
            requests: Some(requests),
            answers,
            timeout,
            has_answered: false,
        });
        Ok(Self::fallible("command", move |completion| program.lock().ask(completion)))
    }
}

struct Program {
    child: Child,
    /// None once it has failed, since its answers may then be out of step.
    requests: Option<Sender<String>>,
    answers: Receiver<String>,
    timeout: Duration,
    has_answered: bool,
}

impl Program {
    fn ask(&mut self, Completion { text, problem, .. }: Completion<'_>) -> Result<f64> {
        let requests =
            self.requests.take().ok_or_else(|| error!(Reward, "it has failed before"))?;
        let mut row = problem.row().clone();
        if let Some(own) = row.insert("completion".into(), text.into()) {
            row.insert("expected_completion".into(), own);
        }
        self.check_is_silent(Duration::ZERO)?;
        let started = Instant::now();
        // If the program has ended, waiting for its answer tells how.
        let _ = requests.send(format!("{}\n", serde_json::Value::from(row)));
        let value = match self.answers.recv_timeout(self.timeout) {
            Ok(line) => line.parse().or(Err(unwanted(&line, "not a number")))?,
            Err(RecvTimeoutError::Timeout) => {
                return Err(error!(
                    Reward,
                    "it gave no answer within {:?}; it must flush each line that it prints, and `.reward_timeout(..)` allows more time",
                    self.timeout
                ));
            }
            Err(RecvTimeoutError::Disconnected) => {
                let how =
                    self.wait().map_or("closed its output".into(), |it| format!("ended ({it})"));
                return Err(error!(
                    Reward,
                    "it has {how}, but must answer every line of its input"
                ));
            }
        };
        // A number that it prints on starting would put every answer one place late.
        if !std::mem::replace(&mut self.has_answered, true) {
            self.check_is_silent(started.elapsed().clamp(GRACE / 8, GRACE))?;
        }
        self.requests = Some(requests);
        Ok(value)
    }

    fn check_is_silent(&self, time: Duration) -> Result<()> {
        match self.answers.recv_timeout(time) {
            Ok(line) => Err(unwanted(&line, "more than one line for a completion")),
            Err(_) => Ok(()),
        }
    }

    fn wait(&mut self) -> Option<ExitStatus> {
        let started = Instant::now();
        while matches!(self.child.try_wait(), Ok(None)) && started.elapsed() < GRACE {
            thread::sleep(Duration::from_millis(5));
        }
        self.child.try_wait().ok()?
    }
}

fn unwanted(line: &str, what: &str) -> Error {
    let line = String::from_iter(line.chars().take(80));
    error!(Reward, "it printed {line:?}, which is {what}; print anything else to standard error")
}

impl Drop for Program {
    fn drop(&mut self) {
        self.requests = None;
        if self.wait().is_some() {
            return;
        }
        // With all that it has started, as a script that wraps another does.
        let (mut system, mut doomed) = (System::new(), vec![Pid::from_u32(self.child.id())]);
        system.refresh_processes(ProcessesToUpdate::All, false);
        while let Some(pid) = doomed.pop() {
            let children = system.processes().values().filter(|it| it.parent() == Some(pid));
            doomed.extend(children.map(Process::pid));
            system.process(pid).map(Process::kill);
        }
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}
