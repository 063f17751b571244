/** What was last known of the newest kernels, kept in the browser across reloads, since a busy one cannot be asked. */

const KEY = 'cudadoc:statuses';
const KEPT = 20;

export interface Memory {
  status: string;
  /** Of the kernel's process. */
  token: string;
  /** The newest report that reached a page. */
  seen: string;
}

export function recall(kernelId: string | undefined): Memory {
  const [, status = '', token = '', seen = ''] = stored().find(([id]) => id === kernelId) ?? [];
  return { status, token, seen };
}

export function remember(kernelId: string | undefined, news: Partial<Memory>): void {
  if (kernelId) {
    const { status, token, seen } = { ...recall(kernelId), ...news };
    const entries = [[kernelId, status, token, seen], ...stored().filter(([id]) => id !== kernelId)].slice(0, KEPT);
    try {
      window.localStorage.setItem(KEY, entries.map(entry => entry.join('=')).join(' '));
    } catch (error) {
      console.debug('cudadoc: the browser does not keep the status', error);
    }
  }
}

function stored(): string[][] {
  try {
    return (window.localStorage.getItem(KEY)?.split(' ') ?? []).map(entry => entry.split('='));
  } catch (error) {
    console.debug('cudadoc: the browser does not keep the status', error);
    return [];
  }
}
