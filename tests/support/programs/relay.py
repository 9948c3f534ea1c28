"""A TCP relay. On SIGUSR1 the connections that are open go silent, and stay open."""

import asyncio
import signal
import sys

port, target_host, target_port = sys.argv[1:]
generation = 0


def silence():
    global generation
    generation += 1
    print("silenced", flush=True)


async def copy(reader, writer, born):
    while data := await reader.read(65536):
        if born == generation:
            writer.write(data)
    if born == generation:
        writer.close()


async def relay(reader, writer):
    born = generation
    far_reader, far_writer = await asyncio.open_connection(target_host, target_port)
    await asyncio.gather(
        copy(reader, far_writer, born), copy(far_reader, writer, born), return_exceptions=True
    )


async def main():
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, silence)
    server = await asyncio.start_server(relay, "0.0.0.0", port)
    print("relaying", flush=True)
    await server.serve_forever()


asyncio.run(main())
