package dev.coretap;

import java.util.concurrent.atomic.AtomicLong;

/** The socket through which a host records this process, from {@link Coretap#serve}. */
public final class Server implements AutoCloseable {
    private final AtomicLong handle;

    Server(long handle) {
        this.handle = new AtomicLong(handle);
    }

    /**
     * Ends a host's recording, if there is one, and closes the socket.
     *
     * @throws IllegalStateException if it is closed already
     */
    @Override
    public void close() {
        long server = handle.getAndSet(0);
        if (server == 0) {
            throw new IllegalStateException("the server is closed already");
        }
        Native.stopServing(server);
    }
}
