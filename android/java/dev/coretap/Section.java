package dev.coretap;

import java.io.Closeable;

/** A section that is under way, from {@link Coretap#section}. */
public final class Section implements Closeable {
    static final Section UNRECORDED = new Section(0);

    private final long id;

    Section(long id) {
        this.id = id;
    }

    /**
     * Ends the section. It never throws. Closing it twice, or on another thread, as a coroutine may after it has been
     * suspended, is counted in the trace; in the second case the section is lost.
     */
    @Override
    public void close() {
        if (id != 0) {
            Native.end(id);
        }
    }
}
