//! The same work on each of two connections, taking turns so that both meet the same noise.

use std::io;
use std::time::Instant;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// The size of each write and read in bulk.
const CHUNK: usize = 256 << 10;

pub trait Duplex: AsyncRead + AsyncWrite + Unpin {}

impl<T: AsyncRead + AsyncWrite + Unpin> Duplex for T {}

#[derive(Clone, Copy)]
pub struct Plan {
    pub size: usize,
    pub round_trips: usize,
    pub mebibytes: usize,
    pub rounds: usize,
}

#[derive(Clone, Copy)]
pub struct Figures {
    /// The median round trip.
    pub micros: f64,
    /// In each second.
    pub gigabytes: f64,
}

impl Plan {
    fn chunks(self) -> usize {
        self.mebibytes * ((1 << 20) / CHUNK)
    }

    pub async fn serve(self, mut first: impl Duplex, mut second: impl Duplex) -> io::Result<()> {
        for _ in 0..self.rounds {
            self.serve_round(&mut first).await?;
            self.serve_round(&mut second).await?;
        }
        Ok(())
    }

    async fn serve_round(self, stream: &mut impl Duplex) -> io::Result<()> {
        let (mut request, mut chunk) = (vec![0; self.size], vec![0; CHUNK]);
        for _ in 0..self.round_trips {
            stream.read_exact(&mut request).await?;
            stream.write_all(&request).await?;
        }
        for index in 0..self.chunks() {
            stream.read_exact(&mut chunk).await?;
            if [chunk[0], chunk[CHUNK - 1]] != [index as u8; 2] {
                return Err(io::Error::other("a chunk has wrong bytes"));
            }
        }
        stream.write_u8(0).await
    }

    pub async fn measure(
        self,
        mut first: impl Duplex,
        mut second: impl Duplex,
    ) -> io::Result<[Figures; 2]> {
        let mut rounds = Vec::new();
        for _ in 0..self.rounds {
            rounds.push([
                self.measure_round(&mut first).await?,
                self.measure_round(&mut second).await?,
            ]);
        }
        Ok([0, 1].map(|which| Figures {
            micros: median(rounds.iter().map(|round| round[which].micros).collect()),
            gigabytes: median(rounds.iter().map(|round| round[which].gigabytes).collect()),
        }))
    }

    async fn measure_round(self, stream: &mut impl Duplex) -> io::Result<Figures> {
        let (mut request, mut chunk) = (vec![1; self.size], vec![1; CHUNK]);
        let mut times = Vec::with_capacity(self.round_trips);
        for _ in 0..self.round_trips {
            let start = Instant::now();
            stream.write_all(&request).await?;
            stream.read_exact(&mut request).await?;
            times.push(start.elapsed().as_secs_f64() * 1e6);
        }
        let start = Instant::now();
        for index in 0..self.chunks() {
            (chunk[0], chunk[CHUNK - 1]) = (index as u8, index as u8);
            stream.write_all(&chunk).await?;
        }
        stream.read_u8().await?;
        let gigabytes = (self.chunks() * CHUNK) as f64 / 1e9 / start.elapsed().as_secs_f64();
        Ok(Figures { micros: median(times), gigabytes })
    }
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
