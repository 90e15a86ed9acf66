import { expect, test } from '@playwright/test';
import { lossScale } from '../../src/view/gradients/readings';

test('a loss that explodes gets a log scale, unless it is ever negative', () => {
  expect(lossScale([4, 0.01])).toBe('linear');
  expect(lossScale([4, 1e30, 'nonfinite'])).toBe('log');
  expect(lossScale([-4, 4, 1e30])).toBe('linear');
});
